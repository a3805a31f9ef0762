"""Sets of rules in Kafka. Each is kept under its digest for ever, and the generation names the one in force."""

import msgspec
from msgspec.structs import replace

from coretally._errors import SetupError, TransientError
from coretally._kafka.cluster import Cluster
from coretally._kafka.ledger import Generation, RulesInForce, live_generation, store_generation
from coretally._kafka.reading import read_compacted
from coretally._kafka.writing import AckedWriter
from coretally.schemas._envelope import MESSAGE_LIMIT_BYTES
from coretally.schemas._rules import Rules


def stored_rules(cluster: Cluster, digest: str) -> Rules:
    if not digest:
        return Rules()
    topic = cluster.topics.generations
    try:
        return msgspec.json.decode(read_compacted(cluster, topic)[_key(digest)], type=Rules)
    except (KeyError, msgspec.DecodeError) as error:
        raise SetupError(
            f"cannot read the rules {digest} in {topic} ({error}); if a later release wrote them, upgrade coretally"
        ) from error


def require_in_force(cluster: Cluster, rules: Rules) -> bool:
    """Raises if data has been metered by other rules. False if they are not in force, but nothing has been."""
    if (generation := live_generation(cluster)) is None:
        return False
    if generation.rules.digest == rules.digest():
        return True
    observations = cluster.topics.of_generation(generation.number, "observations")
    if cluster.describe(observations) and any(cluster.end_offsets(observations, range(generation.partitions)).values()):
        raise TransientError(
            "the [rules] in the settings, or their map files, differ from those in force. See how with "
            "`coretally rules`, then put them in force with `coretally rules --apply`. Intake waits for that"
        )
    return False


def put_in_force(cluster: Cluster, generation: Generation, rules: Rules) -> None:
    """For all raw data that intake has yet to read."""
    if len(text := rules.text()) > MESSAGE_LIMIT_BYTES:
        raise SetupError(
            f"the rules take {len(text):,} bytes with their map files, and {MESSAGE_LIMIT_BYTES:,} is the most; "
            "map by group or by pattern"
        )
    writer = AckedWriter(cluster)
    if digest := rules.digest():
        writer.write(cluster.topics.generations, text, _key(digest))
        writer.flush()
    store_generation(cluster, writer, replace(generation, rules=RulesInForce(digest=digest)))
    writer.flush()


def _key(digest: str) -> bytes:
    return f"rules/{digest}".encode()
