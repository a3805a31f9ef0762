"""Run, compare or promote a replay from start to end, and tell the operator what it covers."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from coretally._audit.scratch.database import scratch_in
from coretally._config import Settings
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import existing_history
from coretally._kafka.raw import raw_extents
from coretally._replay import promote as promotion
from coretally._replay.control import begun_replay, in_control, scratch_folder
from coretally._replay.diff import Diff, common_extent
from coretally._replay.exclusions import range_name
from coretally._replay.losses import described, require_no_new_loss
from coretally._replay.stages import ReplayWorkers, running
from coretally._replay.start import Request, begin_or_resume
from coretally._replay.versions import metered_by_older_rules
from coretally._runtime.console import printable, say
from coretally._runtime.session import connected
from coretally._schemas.control.replay import Phase, Replay


def replay(settings: Settings, request: Request, workers: AbstractContextManager[ReplayWorkers]) -> Replay:
    """Begin or resume a replay, and run it until it has caught up."""
    promoting = Phase.FENCING, Phase.RELAYING, Phase.PUBLISHING
    with connected(settings, briefly=True) as cluster, in_control(cluster, settings.state_dir, promoting) as control:
        if request.limit and request.limit.sites:
            _warn_of_unknown_sites(cluster, request.limit.sites)
        begun = begin_or_resume(control, request)
        _describe(cluster, begun)
        with workers as entered, running(cluster, begun, entered) as stages:
            stages.catch_up()
    return begun


@contextlib.contextmanager
def comparison(settings: Settings) -> Iterator[Diff]:
    """Yield the differences between the replay and the live generation, and then say what was not compared."""
    with connected(settings, briefly=True) as cluster:
        begun = begun_replay(history := existing_history(cluster))
        _describe(cluster, begun)
        require_no_new_loss(cluster, history, begun)
        if settings.rules.stored().digest() != begun.rules:
            say("the settings' rules have changed since this replay began, and it does not have them")
        with scratch_in(scratch_folder(cluster, settings.state_dir, begun.number)) as scratch:
            extent = common_extent(cluster, history, begun)
            found = Diff(scratch, cluster, begun, extent.compared)
            yield found
    outcome = f"records: {found}" if any(found.counts.values()) else "no record would change"
    say(f"so far, {outcome}" if extent.replay_behind else outcome)
    if found.kept:
        say(f"left as they are, because their raw data is gone: {found.kept:,}")
    if extent.replay_behind:
        say(f"not compared: {extent.replay_behind:,} raw messages that `coretally replay` has yet to read")
    if extent.live_behind:
        say(f"not compared: {extent.live_behind:,} raw messages that the live generation has yet to read")


def promote(
    settings: Settings, workers: AbstractContextManager[ReplayWorkers]
) -> tuple[Replay, promotion.Outcome | None]:
    """Make the replay the live generation, and return it with the outcome. That is None if it was live already."""
    rules = settings.rules.stored()
    with connected(settings, briefly=True) as cluster, in_control(cluster, settings.state_dir) as control:
        with workers as entered:
            promoted, found = promotion.promote(control, rules, entered)
        _describe(cluster, promoted)
    return promoted, found


def _describe(cluster: Cluster, replay: Replay) -> None:
    if replay.limit:
        say(f"the rules of generation {replay.number} apply to this part of history alone: {replay.limit}")
    history = existing_history(cluster)
    if older := metered_by_older_rules(cluster, history.generations[replay.base]):
        say(f"today's accounting rules also replace older ones, in all the history of {', '.join(older)}")
    for exclusion in replay.exclusions:
        say(f"excluded: {range_name(cluster, exclusion)}: {printable(exclusion.reason)}")
    if any(exclusion not in history.exclusions_of(replay.base) for exclusion in replay.exclusions):
        say(
            "warning: Gratia is charged twice for excluded work that is imported again before the promotion, or under "
            "another site or source. To move work to another, use `coretally withdraw` instead of --exclude"
        )
    for loss in replay.losses:
        say(described(cluster, loss))
    if replay.in_doubt:
        sources = ", ".join(sorted({cluster.topics.source_name(loss.topic) for loss in replay.losses}))
        say(
            f"warning: Kafka has also lost some of what was billed, so records of {sources} may stay missing. From the "
            "promotion on, `coretally losses` lists that until you accept it"
        )


def _warn_of_unknown_sites(cluster: Cluster, sites: Sequence[str]) -> None:
    known = {cluster.topics.site_and_source(raw.topic)[0] for raw in raw_extents(cluster).values()}
    for site in sorted(set(sites) - known):
        say(f"{printable(site)} has no raw topic, so only map rules apply, to the pilots that a pool reports for it")
