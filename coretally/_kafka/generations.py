"""The generations of a ledger: which is live, which is being replayed, and so which may write."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import read_compacted, read_latest
from coretally._runtime.errors import SetupError
from coretally._schemas.control.replay import Exclusion, Replay
from coretally._schemas.control.withdrawal import Withdrawal

T = TypeVar("T")

LIVE_KEY = b"live"
# Generation 1 until rules are put in force. Under that generation's own key, a stage that started at the same time as
# the others could write it after those rules, and undo them.
FIRST_KEY = b"first"
_GENERATION, _REPLAY, _WITHDRAWAL = b"generation/", b"replay/", b"withdrawal/"


class RulesInForce(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Names a generation's rules. A release that knows no rules refuses `digest`, rather than meter without them."""

    version: int = 1  # of their stored form
    digest: str = ""  # of those in the settings

    def __str__(self) -> str:
        return f"{self.version}/{self.digest or 'default'}"


class Generation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One numbered pass over the raw topics.

    It is stored in Kafka, so that every worker meters alike whatever its own settings say.
    """

    format: int
    number: int
    partitions: int
    rules: RulesInForce


@dataclass(frozen=True, slots=True)
class History:
    """Every generation, replay and withdrawal of the ledger, by number."""

    live: Generation
    generations: dict[int, Generation]
    replays: dict[int, Replay]
    withdrawals: dict[int, Withdrawal]

    @property
    def open_replay(self) -> Replay | None:
        return next((replay for replay in self.replays.values() if replay.is_open), None)

    @property
    def live_replay(self) -> Replay | None:
        """The replay from which the live generation came, if any."""
        return self.replays.get(self.live.number)

    @property
    def is_paused(self) -> bool:
        """Whether a promotion has fenced the live generation's meters, so that `usage` may be partly of the next."""
        return (replay := self.open_replay) is not None and replay.is_taking_over

    @property
    def exclusions(self) -> tuple[Exclusion, ...]:
        """What the live generation leaves out."""
        return self.exclusions_of(self.live.number)

    @property
    def unfinished_withdrawals(self) -> list[Withdrawal]:
        return [each for each in self.withdrawals.values() if each.generation == self.live.number and not each.finished]

    def exclusions_of(self, number: int) -> tuple[Exclusion, ...]:
        """Return what a generation's replay left out, and what has been withdrawn from it since."""
        return (self.replays[number].exclusions if number in self.replays else ()) + self.withdrawn_from(number)

    def withdrawn_from(self, number: int) -> tuple[Exclusion, ...]:
        return tuple(e for each in self.withdrawals.values() if each.generation == number for e in each.exclusions)

    def may_write(self, number: int, *, replaying: bool) -> bool:
        replay = self.open_replay
        if replaying:
            return replay is not None and replay.number == number and replay.may_write
        return number == self.live.number and not self.is_paused


def history_of(cluster: Cluster) -> History | None:
    """Read the history, or return None if there is no ledger.

    It includes every change that was committed before the call. Asking again reads only what is new.
    """
    topic = cluster.topics.generations
    keys = (LIVE_KEY, FIRST_KEY, _GENERATION, _REPLAY, _WITHDRAWAL)
    return _history_in(topic, read_latest(cluster, topic, keys))


def settled_history(cluster: Cluster) -> History | None:
    """Read the history without waiting for an open transaction. It may lack a change that has just been committed."""
    return _history_in(cluster.topics.generations, read_compacted(cluster, cluster.topics.generations))


def _history_in(topic: str, stored: dict[bytes, bytes]) -> History | None:
    if LIVE_KEY not in stored:
        return None
    if FIRST_KEY in stored:
        stored.setdefault(_GENERATION + b"1", stored[FIRST_KEY])

    def decoded(prefix: bytes, kind: type[T]) -> dict[int, T]:
        found = {int(key.removeprefix(prefix)): value for key, value in stored.items() if key.startswith(prefix)}
        return {number: msgspec.json.decode(found[number], type=kind) for number in sorted(found)}

    try:
        generations = decoded(_GENERATION, Generation)
        if newer := [generation.format for generation in generations.values() if generation.format != 1]:
            raise ValueError(f"format {newer[0]}")
        live = generations[int(stored[LIVE_KEY])]
        return History(live, generations, decoded(_REPLAY, Replay), decoded(_WITHDRAWAL, Withdrawal))
    except (KeyError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(
            f"cannot read the live generation in {topic} ({error}); if a later release wrote it, upgrade coretally"
        ) from error


def existing_history(cluster: Cluster) -> History:
    if (history := history_of(cluster)) is None:
        raise SetupError(
            f"there is no ledger: {cluster.topics.generations} is missing or empty. `coretally up` makes one"
        )
    return history


def live_generation(cluster: Cluster) -> Generation | None:
    return history.live if (history := history_of(cluster)) else None


def entry_of(item: Generation | Replay | Withdrawal) -> tuple[bytes, bytes]:
    """Encode an item as its value and its key on the `generations` topic."""
    prefix = {Generation: _GENERATION, Replay: _REPLAY, Withdrawal: _WITHDRAWAL}[type(item)]
    return msgspec.json.encode(item), prefix + b"%d" % item.number
