"""The work that the APEL sink holds back, as its last round found it."""

from collections import Counter, defaultdict

from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import read_latest
from coretally._sinks.apel.sent import ROUND_KEY, Round, decoded
from coretally._sinks.apel.settings import sent_topic


def last_round(cluster: Cluster) -> Round:
    """Read the last round. Asking again reads only what is new."""
    stored = read_latest(cluster, sent_topic(cluster.topics), (ROUND_KEY,))
    return decoded(stored[ROUND_KEY], Round) if ROUND_KEY in stored else Round()


def held_by_site(cluster: Cluster) -> dict[str, str]:
    """Word a warning for each site that has held work."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for work in last_round(cluster).held:
        counts[work.site][work.reason] += work.records
    return {
        site: f"records of {site} that are held back from APEL: "
        f"{', '.join(f'{n:,} ({reason})' for reason, n in reasons.most_common())}; `coretally apel held` lists them"
        for site, reasons in sorted(counts.items())
    }
