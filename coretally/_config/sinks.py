"""Settings for where records go."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from coretally._config.values import Address, ApiUrl, Cluster, Moment, Name, Period, Section, SqlName, matching

_PROJECT = r"[a-z0-9][a-z0-9.:-]*"

Label = Annotated[str, matching(r"[^\x00-\x1f]{1,200}", "give up to 200 characters on one line")]
ProbeName = Annotated[Label, matching(r"[^{}]*(\{site\}[^{}]*)?", "the only placeholder is {site}")]


class StoreSettings(Section):
    path: Path | None = None


class JobView(Section):
    """A view of one cluster with the columns of slurm-gcp's load_bq.py."""

    cluster: Cluster
    site: Name | None = None
    name: SqlName | None = None
    cluster_id: str | None = None
    job_db_uuid: Literal["INT64", "STRING"] | None = None
    existing_table: Annotated[str, matching(rf"({_PROJECT}\.)?\w+\.[\w-]+", "give [project.]dataset.table")] | None = (
        None
    )
    existing_tz: Annotated[str, matching(r"[\w/+-]+", "give a zone such as America/Chicago")] = "UTC"


class BigQuerySettings(Section):
    project: Annotated[str, matching(_PROJECT, "give a Google Cloud project id")]
    dataset: SqlName = "coretally"
    location: str | None = None
    credentials_file: Path | None = None
    use_default_credentials: bool = False
    emulator_rest: Address | None = None
    emulator_grpc: Address | None = None
    timeout: Period = 60
    job_views: list[JobView] = []

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if bool(self.emulator_rest) != bool(self.emulator_grpc):
            raise ValueError("set both emulator_rest and emulator_grpc, or neither")
        if sum(map(bool, (self.credentials_file, self.use_default_credentials, self.emulator_rest))) != 1:
            raise ValueError("set exactly one of credentials_file, use_default_credentials and emulator_rest")
        return self


class GratiaSite(Section):
    """What differs for one site."""

    name: Label | None = None
    probe_name: ProbeName | None = None
    grid: Label | None = None
    cutover: Moment | None = None
    pilot_cutover: Moment | None = None
    require_vo: bool | None = None


class GratiaSettings(Section):
    url: Annotated[
        str,
        matching(r"https?://[\w.\[\]:-]+/[\w./~-]+", "give a URL such as https://HOST/gratia-servlets/rmi"),
    ]
    ca_file: Path | None = None
    certificate_file: Path | None = None
    key_file: Path | None = None
    timeout: Period = 120
    bundle_records: int = Field(100, ge=1, le=5000)
    bundle_bytes: int = Field(1_800_000, ge=1000, le=10_000_000)
    probe_name: ProbeName = "coretally:{site}"
    pilot_probe_name: ProbeName | None = None
    grid: Label = "Local"
    cutover: Moment | None = None
    pilot_cutover: Moment | None = None
    require_vo: bool = False
    sites: dict[str, GratiaSite] = {}

    @model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        if (self.ca_file or self.certificate_file) and not self.url.startswith("https:"):
            raise ValueError("ca_file and certificate_file need an https URL")
        if self.key_file and not self.certificate_file:
            raise ValueError("key_file needs certificate_file")
        return self


class RegistrySettings(Section):
    url: ApiUrl
    ca_file: Path | None = None
    username: str | None = None
    password_file: Path | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.username) != bool(self.password_file):
            raise ValueError("set both username and password_file, or neither")
        return self


class Sinks(Section):
    store: StoreSettings | None = None
    bigquery: BigQuerySettings | None = None
    gratia: GratiaSettings | None = None
    registry: RegistrySettings | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, sink in self if sink is not None] or ["store"]
