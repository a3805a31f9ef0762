"""The dataset, the append-only table and the views over it. Nothing is updated unless it differs."""

import re

from google.api_core.exceptions import NotFound
from google.cloud import bigquery

from coretally._config.sinks import JobView
from coretally._errors import SetupError
from coretally.schemas._columns import current_records_sql
from coretally.sinks._bigquery.clients import Clients, rest_errors
from coretally.sinks._bigquery.job_view import COLUMNS, job_view_sql
from coretally.sinks._bigquery.rows import SCHEMA

FORMAT = 1
_LABEL = "coretally_format"
VERSIONS, CURRENT = "usage_versions", "usage_current"


class Tables:
    def __init__(self, clients: Clients, site: str) -> None:
        self._client, self._settings, self._site = clients.rest, clients.settings, site
        self._dataset = f"{self._settings.project}.{self._settings.dataset}"
        self.path = f"projects/{self._settings.project}/datasets/{self._settings.dataset}/tables/{VERSIONS}"
        # The library's own deadlines outlast Kafka's poll interval.
        self._retry = bigquery.DEFAULT_RETRY.with_timeout(self._settings.timeout)
        self._timeout = self._settings.timeout

    def prepare(self) -> str:
        """Create what is missing. Returns a mark that changes if the table is ever made again."""
        with rest_errors(f"set up {self._dataset}"):
            try:
                self._client.get_dataset(self._dataset, self._retry, self._timeout)
            except NotFound:
                dataset = bigquery.Dataset(self._dataset)
                dataset.location = self._settings.location
                self._client.create_dataset(dataset, True, self._retry, self._timeout)
            table = self._prepare_table()
            self._prepare_view(CURRENT, current_records_sql(f"`{self._dataset}.{VERSIONS}`"))
            for view in self._settings.job_views:
                self._prepare_view(view.name or "jobs_" + re.sub(r"\W", "_", view.cluster), self._job_view(view))
        return f"{self._dataset}.{VERSIONS}@{table.created.timestamp() if table.created else 0:.3f}"

    def _get(self, name: str) -> bigquery.Table | None:
        try:
            return self._client.get_table(name, self._retry, self._timeout)
        except NotFound:
            return None

    def _create(self, table: bigquery.Table) -> bigquery.Table:
        table.labels = {_LABEL: str(FORMAT)}
        return self._client.create_table(table, True, self._retry, self._timeout)

    def _ours(self, table: bigquery.Table) -> bigquery.Table:
        found = table.labels.get(_LABEL, "")
        if not found.isdigit():
            raise SetupError(f"{self._dataset}.{table.table_id} exists and was not made by coretally")
        if int(found) > FORMAT:
            raise SetupError(f"{self._dataset}.{table.table_id} has format {found}; upgrade coretally")
        return table

    def _prepare_table(self) -> bigquery.Table:
        wanted = bigquery.Table(f"{self._dataset}.{VERSIONS}", SCHEMA)
        # By arrival: BigQuery refuses a streamed row whose partitioning column is over ten years old.
        wanted.time_partitioning = bigquery.TimePartitioning(bigquery.TimePartitioningType.MONTH)
        wanted.clustering_fields = ["record_id"]
        table = self._ours(self._get(f"{self._dataset}.{VERSIONS}") or self._create(wanted))
        present = {field.name for field in table.schema}
        if added := [field for field in SCHEMA if field.name not in present]:
            table.schema = [*table.schema, *added]
            self._client.update_table(table, ["schema"], retry=self._retry, timeout=self._timeout)
        return table

    def _prepare_view(self, name: str, sql: str) -> None:
        wanted = bigquery.Table(f"{self._dataset}.{name}")
        wanted.view_query = sql
        view = self._ours(self._get(f"{self._dataset}.{name}") or self._create(wanted))
        if view.view_query is None:
            raise SetupError(f"{self._dataset}.{name} is a table, so no view can have that name")
        if view.view_query != sql:
            view.view_query = sql
            self._client.update_table(view, ["view_query"], retry=self._retry, timeout=self._timeout)

    def _job_view(self, view: JobView) -> str:
        existing, types = view.existing_table, {}
        if existing:
            existing = existing if existing.count(".") > 1 else f"{self._settings.project}.{existing}"
            if (table := self._get(existing)) is None:
                raise SetupError(f"existing_table: {existing} was not found")
            types = {field.name: field.field_type for field in table.schema}
            if missing := [name for name in COLUMNS if name not in types and name != "admin_comment"]:
                raise SetupError(f"existing_table: {existing} lacks load_bq.py's columns {', '.join(missing)}")
        names = f"{self._dataset}.{VERSIONS}", f"{self._dataset}.{CURRENT}"
        return job_view_sql(view, view.site or self._site, *names, existing, types)

    def last_offsets(self, topic_id: str) -> dict[int, int]:
        """The greatest Kafka offset that the table holds of each partition."""
        config = bigquery.QueryJobConfig(
            use_query_cache=False,
            query_parameters=[bigquery.ScalarQueryParameter("topic_id", "STRING", topic_id)],
        )
        sql = (
            f"SELECT kafka_partition, MAX(kafka_offset) FROM `{self._dataset}.{VERSIONS}` "
            "WHERE topic_id = @topic_id GROUP BY kafka_partition"
        )
        with rest_errors("find where the table ends"):
            rows = self._client.query_and_wait(
                sql,
                job_config=config,
                api_timeout=self._timeout,
                wait_timeout=self._timeout,
                retry=self._retry,
                job_retry=self._retry,
            )
            return {row[0]: row[1] for row in rows}
