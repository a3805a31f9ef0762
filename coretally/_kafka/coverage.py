"""Read each source's coverage from the meters' counts and the operators' declarations, and store a declaration."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from coretally._kafka.accounts import SourceAccount
from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import read_latest
from coretally._kafka.writing import AckedWriter
from coretally._runtime.errors import SetupError
from coretally._schemas.coverage.sources import Declaration, SourceCoverage, coverage_of
from coretally._schemas.coverage.spans import Span, union

_DECLARATION = b"coverage/"


def declarations_of(cluster: Cluster) -> list[Declaration]:
    """List every declaration, revoked or not, the oldest first. Asking again reads only what is new."""
    topic = cluster.topics.generations
    stored = read_latest(cluster, topic, (_DECLARATION,))
    try:
        found = [msgspec.json.decode(value, type=Declaration) for value in stored.values()]
    except msgspec.DecodeError as error:
        raise SetupError(
            f"cannot read a declaration in {topic} ({error}); if a later release wrote it, upgrade coretally"
        ) from error
    return sorted(found, key=lambda declaration: declaration.made)


def store_declaration(cluster: Cluster, declaration: Declaration) -> None:
    writer = AckedWriter(cluster)
    writer.write(cluster.topics.generations, msgspec.json.encode(declaration), _DECLARATION + declaration.id.encode())
    writer.flush()


def coverage_in(cluster: Cluster, accounts: Iterable[SourceAccount]) -> list[SourceCoverage]:
    """Return the coverage of each source that has an account, in the order of their names."""
    read: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
    for account in accounts:
        read[cluster.topics.site_and_source(account.topic)] += account.covered
    declarations = declarations_of(cluster)
    return [coverage_of(*source, union(spans), declarations) for source, spans in sorted(read.items())]
