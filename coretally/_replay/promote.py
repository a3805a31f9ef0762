"""Hand live processing to a replay. Each step is stored before it is acted on, and can be run again.

REPLAYING   the replay catches up beside the live generation, and the two are compared
FENCING     the old meters are shut out, and the replay reads at least as far as they did
RELAYING    the differences are published, and between them whatever the replay makes of new raw data
PUBLISHING  the replay's meters are shut out too, and the last differences are published
PROMOTED    in one transaction with the number of the live generation

From FENCING on, only the promotion writes to the public topics. That keeps each record's versions in order.
"""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain, islice
from typing import NamedTuple

import structlog
from msgspec import UNSET
from msgspec.structs import replace

from coretally._audit.scratch.database import Scratch, scratch_in
from coretally._kafka.accounts import ProgressTracker
from coretally._kafka.central import publish_schema
from coretally._kafka.generations import LIVE_KEY, History
from coretally._kafka.positions import last_of_usage
from coretally._replay import outbox
from coretally._replay.cleanup import regrant, tidy
from coretally._replay.control import Control, Outgoing, begun_replay, scratch_folder
from coretally._replay.differences import Differences
from coretally._replay.fence import TableWriter, fence, mark_retired
from coretally._replay.handover import LiveWorkers
from coretally._replay.losses import are_seeds_sound, require_no_new_loss
from coretally._replay.pause import PauseClock
from coretally._replay.stages import ReplayWorkers, Stages, running
from coretally._replay.start import require_same_rules
from coretally._replay.versions import require_same_sources
from coretally._replay.withdrawn import withdrawn_notes
from coretally._schemas.control.replay import Phase, Replay
from coretally._schemas.control.rules import Rules

log = structlog.get_logger()

_MOST_EARLY_ROUNDS = 5  # they shrink, unless raw data comes faster than it can be compared
_IDLE_SECONDS = 0.2


class Outcome(NamedTuple):
    """What one run of a promotion has done."""

    counts: dict[str, int]  # of each kind of change
    pause_seconds: float  # the longest time in which new raw data could not reach `usage`
    was_resumed: bool  # metering was paused already when it began
    is_metering: bool  # live workers have taken over. If not, the last pause has yet to end


def promote(control: Control, rules: Rules, workers: ReplayWorkers) -> tuple[Replay, Outcome | None]:
    """Make the open replay live, and return it with the outcome. There is none if it had been promoted already."""
    history = control.history()
    if (last := history.replays.get(max(history.generations))) and last.phase is Phase.PROMOTED:
        tidy(control, last.number)
        return last, None
    replay = begun_replay(history)
    if not replay.has_published:
        require_same_rules(replay, rules)
        require_same_sources(control.cluster, history.live)
    with scratch_in(scratch_folder(control.cluster, control.state_dir, replay.number)) as scratch:
        promotion = _Promotion(control, scratch, history, replay)
        outcome = promotion.run(workers)
    tidy(control, replay.number)
    return promotion.replay, outcome


class _Promotion:
    def __init__(self, control: Control, scratch: Scratch, history: History, replay: Replay) -> None:
        self._control, self._cluster, self._history, self.replay = control, control.cluster, history, replay
        self._generation = history.generations[replay.number]
        self._old, self._new = (ProgressTracker(self._cluster, each) for each in (history.live, self._generation))
        self._differences = Differences(scratch, self._cluster, replay, self._generation, self._old)
        self._workers = LiveWorkers(self._cluster, history.live, self._generation)
        self._clock = PauseClock(self._cluster, self._new)

    def run(self, workers: ReplayWorkers) -> Outcome:
        was_resumed = self.replay.is_taking_over
        with running(self._cluster, self.replay, workers) as stages:
            self._prepare(stages)
            if not self.replay.has_published:
                self._fence_old(stages)
            is_long = len(self._differences) > outbox.PER_TRANSACTION or self._workers.need_time()
            if is_long and self.replay.phase is not Phase.PUBLISHING:
                self._relay(stages)
        self._switch()  # the stages have left their groups, so the live ones need not wait for them to time out
        self._clock.note_wait()
        is_metering = self._workers.await_metering(self._clock, self._control.state_dir)
        return Outcome(self._differences.records.counts(), self._clock.longest, was_resumed, is_metering)

    def _prepare(self, stages: Stages) -> None:
        """Do all that grows with the ledger, except to publish. In a first run, the old generation still meters."""
        cluster, differences = self._cluster, self._differences

        def catch_up() -> None:
            if not self.replay.has_published:
                stages.catch_up()

        if not self.replay.has_published:
            self._require_no_new_loss()
        regrant(cluster)
        publish_schema(cluster)
        differences.load(is_new=False)
        catch_up()  # past all that was just loaded, or a record that the replay has yet to make is noted as former
        differences.load(is_new=True)
        differences.compare_all()
        table = TableWriter(cluster, self._generation)
        for notes in chain(differences.records.notes(late=False), withdrawn_notes(cluster, self._history, self.replay)):
            stages.stop()
            self._control.require_claim()
            table.write(notes)
        for _ in range(_MOST_EARLY_ROUNDS):
            catch_up()
            if self.replay.is_taking_over or differences.compare_new() <= outbox.PER_TRANSACTION:
                break

    def _fence_old(self, stages: Stages) -> None:
        """Fence the live meters, and run the replay at least as far as they had read."""
        if self.replay.phase is Phase.REPLAYING:
            self._workers.count()
            self._clock.restart()
            self._store(self._differences.begin_fence(self.replay))
        self._control.require_claim()  # a discard may have come since
        mark_retired(self._cluster, self._history.live, retired=True)
        stages.catch_up({key: found.furthest.high_water[0] + 1 for key, found in self._old.reached().items()})
        self._require_no_new_loss()

    def _relay(self, stages: Stages) -> None:
        """Publish the backlog, and after each of its transactions what the replay has metered meanwhile."""
        differences = self._differences

        def pass_on() -> None:
            stages.keep_running()
            metered_until = self._clock.metered_until()
            differences.compare_new()
            differences.records.counts()
            self._publish(differences.urgent())
            self._clock.published(metered_until)

        if self.replay.phase is Phase.FENCING:
            self._store(replace(self.replay, phase=Phase.RELAYING))
        pass_on()
        log.info("publishing the differences, while metering goes on", **differences.records.counts())
        for messages in differences.backlog():
            self._publish(messages)
            pass_on()
        while self._workers.are_restoring():
            time.sleep(_IDLE_SECONDS)
            pass_on()

    def _switch(self) -> None:
        """Fence the replay's meters, publish what is left, and make it the live generation."""
        control, cluster = self._control, self._cluster
        if self.replay.phase is not Phase.PUBLISHING:
            self._store(replace(self.replay, phase=Phase.PUBLISHING))
        fence(cluster, self._generation)
        self._differences.compare_new()
        self._publish(self._differences.rest())
        ended, published = datetime.now(UTC).replace(microsecond=0), last_of_usage(cluster)
        if not are_seeds_sound(cluster, self.replay):  # it is too late to begin again
            self.replay = replace(self.replay, in_doubt=True)
        self.replay = replace(self.replay, phase=Phase.PROMOTED, ended=ended, published=published, relayed_from=UNSET)
        live = Outgoing(cluster.topics.generations, b"%d" % self.replay.number, LIVE_KEY)
        control.commit([control.entry(self.replay), live])

    def _store(self, replay: Replay) -> None:
        self._control.commit([self._control.entry(replay)])
        self.replay = replay

    def _publish(self, messages: Iterable[Outgoing]) -> None:
        waiting = iter(messages)
        while some := list(islice(waiting, outbox.PER_TRANSACTION)):
            self._control.commit(some)

    def _require_no_new_loss(self) -> None:
        require_no_new_loss(self._cluster, self._history, self.replay, (self._old, self._new))
