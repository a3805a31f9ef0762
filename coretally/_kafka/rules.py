"""Sets of rules in Kafka. Each is kept under its digest for ever, and the generation names the one in force."""

import msgspec
from msgspec.structs import replace

from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import Generation, entry_of, existing_history, history_of
from coretally._kafka.reading import read_latest
from coretally._kafka.writing import AckedWriter
from coretally._runtime.errors import SetupError, TransientError
from coretally._schemas.control.rules import VERSION, Limited, Rules, parts_of
from coretally._schemas.envelope import MESSAGE_LIMIT_BYTES


def stored_rules(cluster: Cluster, digest: str) -> Rules:
    """Read the rules with this digest. The empty digest means the defaults."""
    if not digest:
        return Rules()
    topic = cluster.topics.generations
    stored = read_latest(cluster, topic, (_key(""),))
    try:
        return msgspec.json.decode(stored[_key(digest)], type=Rules)
    except (KeyError, msgspec.DecodeError) as error:
        raise SetupError(
            f"cannot read the rules {digest} in {topic} ({error}); if a later release wrote them, upgrade coretally"
        ) from error


def labelled_rules(cluster: Cluster, label: str) -> tuple[Rules, Limited]:
    """Read the rules that a label names: the base set, and the limited sets that replays laid over it."""
    digest, numbers = parts_of(label)
    replays = [existing_history(cluster).replays[number] for number in numbers]
    return stored_rules(cluster, digest), tuple((r.limit, stored_rules(cluster, r.rules)) for r in replays if r.limit)


def require_known_rules(generation: Generation) -> None:
    """Refuse a generation whose rules a later release has stored in a form that this one cannot read."""
    if generation.rules.version > VERSION:
        raise SetupError(
            f"the rules of generation {generation.number} have format {generation.rules.version}, and this release "
            f"reads up to {VERSION}; upgrade coretally"
        )


def require_in_force(cluster: Cluster, rules: Rules) -> bool:
    """Return True if `rules` are in force, and False if they are not but nothing has been metered yet.

    Raises TransientError if data has been metered by other rules.

    Rules that are being replayed are let through, so that the live pipeline goes on with its own meanwhile.
    """
    if (history := history_of(cluster)) is None:
        return False
    generation, replay = history.live, history.open_replay
    require_known_rules(generation)
    if rules.digest() in (generation.rules.digest, replay and replay.rules):
        return True
    observations = cluster.topics.of_generation(generation.number, "observations")
    if cluster.describe(observations) and any(cluster.end_offsets(observations, range(generation.partitions)).values()):
        raise TransientError(
            "the [rules] in the settings, or their map files, differ from those in force. See how with "
            "`coretally rules`, then put them in force with `coretally rules --apply`, or apply them to history with "
            "`coretally replay`. Intake waits for either"
        )
    return False


def store_rules(cluster: Cluster, rules: Rules) -> None:
    """Store the rules under their digest, without putting them in force."""
    if len(text := rules.text()) > MESSAGE_LIMIT_BYTES:
        raise SetupError(
            f"the rules take {len(text):,} bytes with their map files, and {MESSAGE_LIMIT_BYTES:,} is the most; "
            "map by group or by pattern"
        )
    if digest := rules.digest():
        writer = AckedWriter(cluster)
        writer.write(cluster.topics.generations, text, _key(digest))
        writer.flush()


def put_in_force(cluster: Cluster, generation: Generation, rules: Rules) -> None:
    """Store the rules, and make them apply to all raw data that intake has yet to read."""
    store_rules(cluster, rules)
    changed = replace(generation, rules=replace(generation.rules, digest=rules.digest()))
    writer = AckedWriter(cluster)
    writer.write(cluster.topics.generations, *entry_of(changed))
    writer.flush()


def _key(digest: str) -> bytes:
    return f"rules/{digest}".encode()
