"""Open the sinks that hold every version of each record."""

import contextlib
from collections.abc import Iterator

from coretally._config import Settings
from coretally._kafka.cluster import Cluster, TopicInfo
from coretally.sinks._copy import Copy
from coretally.sinks._reading import UsageReader

CHECKED = ("store", "bigquery", "gratia")


@contextlib.contextmanager
def opened_copy(name: str, cluster: Cluster, settings: Settings, usage: TopicInfo) -> Iterator[Copy]:
    if name == "bigquery" and settings.sinks.bigquery:
        from coretally.sinks._bigquery.audit import BigQueryCopy
        from coretally.sinks._bigquery.clients import connect

        with contextlib.closing(connect(settings.sinks.bigquery)) as clients:
            yield BigQueryCopy(cluster, clients, settings.site, usage)
    else:
        from coretally.sinks._store.audit import StoreCopy

        yield StoreCopy(settings.store_path, UsageReader(cluster, None, usage.id))
