"""Begin a replay, or find that the one under way is the one that is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from coretally._audit.scratch.database import scratch_in
from coretally._kafka.central import open_ledger
from coretally._kafka.generations import Generation, History, RulesInForce
from coretally._kafka.raw import raw_extents
from coretally._kafka.rules import store_rules
from coretally._kafka.topics import OPEN_WORK
from coretally._replay.abandoned import abort_abandoned
from coretally._replay.cleanup import discard
from coretally._replay.control import Control, scratch_folder
from coretally._replay.exclusions import exclusions_after
from coretally._replay.losses import find_losses, outside_cuts
from coretally._replay.seeds import seed
from coretally._replay.trees import capacity_seeds, tree_seeds
from coretally._replay.versions import require_same_sources
from coretally._runtime.errors import SetupError
from coretally._schemas.control.replay import Exclusion, Phase, Replay
from coretally._schemas.control.rules import VERSION, Limit, Rules


@dataclass(frozen=True, slots=True)
class Request:
    """The rules, limit and exclusions that a replay is asked for."""

    rules: Rules
    limit: Limit | None = None
    exclude: Sequence[str] = ()
    include: Sequence[str] = ()
    reason: str = ""


def begin_or_resume(control: Control, request: Request) -> Replay:
    open_ledger(control.cluster)
    history = control.history()
    abort_abandoned(control.cluster, history.live)
    require_same_sources(control.cluster, history.live)
    kept: tuple[Exclusion, ...] = ()
    if last := history.live_replay:
        losses = find_losses(control.cluster, history, raw_extents(control.cluster))
        known = [loss.cut for loss in last.losses]
        kept = outside_cuts(last.exclusions, (loss for loss in losses if loss.cut not in known))
    kept += history.withdrawn_from(history.live.number)  # these know the times of their messages
    exclusions = exclusions_after(control.cluster, kept, request.exclude, request.include, request.reason)
    asked = request.limit or request.exclude or request.include
    if (replay := history.open_replay) is None:
        return _begin(control, history, request.rules, request.limit, exclusions)
    if replay.phase is Phase.STARTING:  # a part of its seeds may be out of date, so it begins anew
        if asked:
            return _begin(control, history, request.rules, request.limit, exclusions)
        return _begin(control, history, request.rules, replay.limit, replay.exclusions)
    if replay.is_taking_over:
        raise SetupError(f"generation {replay.number} is being promoted; finish that with `coretally replay promote`")
    require_same_rules(replay, request.rules)
    if asked and (request.limit, _ranges(exclusions)) != (replay.limit, _ranges(replay.exclusions)):
        raise SetupError(
            f"generation {replay.number} is being replayed with another limit or other exclusions. Go on with it "
            "with `coretally replay` alone, or drop it with `coretally replay discard`"
        )
    return replay


def require_same_rules(replay: Replay, rules: Rules) -> None:
    if rules.digest() != replay.rules:
        raise SetupError(
            f"the [rules] in the settings, or their map files, are not those that generation {replay.number} is being "
            "replayed with. Change them back, or drop it with `coretally replay discard` and replay again"
        )


def _ranges(exclusions: Sequence[Exclusion]) -> set[tuple[str, int, int]]:
    return {(exclusion.topic_id, exclusion.first, exclusion.last) for exclusion in exclusions}


def _begin(
    control: Control, history: History, rules: Rules, limit: Limit | None, exclusions: tuple[Exclusion, ...]
) -> Replay:
    """Store a new replay, make its topics and seed its table.

    It is stored before its topics are made, so that `discard` knows of them.
    """
    cluster, live, digest = control.cluster, history.live, rules.digest()
    number, extents = max(history.generations) + 1, raw_extents(cluster)
    store_rules(cluster, rules)
    replay = Replay(
        number=number, base=live.number, phase=Phase.STARTING, began=datetime.now(UTC).replace(microsecond=0),
        limit=limit, rules=digest, exclusions=exclusions, losses=find_losses(cluster, history, extents),
    )  # fmt: skip
    generation = Generation(format=1, number=number, partitions=live.partitions, rules=RulesInForce(VERSION, digest))
    entries = [control.entry(generation), control.entry(replay)]
    if unbegun := history.open_replay:
        entries.append(control.entry(replace(unbegun, phase=Phase.DISCARDED, ended=replay.began)))
    control.commit(entries)
    if unbegun:
        discard(control, unbegun.number)
    names = cluster.topics
    shapes = names.internal(number, live.partitions) | names.outputs(number).shapes(live.partitions)
    for topic, shape in (
        shapes | names.archive(number, live.partitions) | {names.open_work(number): OPEN_WORK}
    ).items():
        cluster.ensure_topic(topic, *shape)
    if replay.losses:
        with scratch_in(scratch_folder(cluster, control.state_dir, number)) as scratch:
            replay = seed(control, scratch, history, replay, list(extents))
        for seeds_of in (tree_seeds, capacity_seeds):
            for messages in seeds_of(cluster, live, number, replay.losses):
                control.commit(messages)
    replay = replace(replay, phase=Phase.REPLAYING)
    control.commit([control.entry(replay)])
    return replay
