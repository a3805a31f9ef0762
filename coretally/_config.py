"""Settings: `coretally.toml`, overridden by `CORETALLY_*` variables. Secrets are named by file."""

import os
import re
import tomllib
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from coretally._errors import SetupError
from coretally.schemas._raw import CLUSTER_PATTERN, NAME_PATTERN

DEFAULT_FILE = Path("coretally.toml")
FILE_VARIABLE = "CORETALLY_CONFIG"
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: Any) -> Any:
    if isinstance(value, str):
        if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", value.strip())):
            raise ValueError('give a duration such as "30s", "5m", "2h" or "7d"')
        return float(match[1]) * _SECONDS_IN[match[2] or "s"]
    return value


def utc_moment(value: Any) -> Any:
    """A date or time, in UTC unless it states an offset."""
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ValueError("give a date such as 2026-01-31 or a time such as 2026-01-31T12:00:00Z") from None
    if isinstance(value, datetime):
        return value if value.tzinfo else value.replace(tzinfo=UTC)
    return datetime(value.year, value.month, value.day, tzinfo=UTC) if isinstance(value, date) else value


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0, allow_inf_nan=False)]
Period = Annotated[Seconds, Field(gt=0)]
Name = Annotated[str, _matching(NAME_PATTERN, "use up to 64 lower-case letters, digits and hyphens")]
Cluster = Annotated[str, _matching(CLUSTER_PATTERN, "give the cluster's name in Slurm"), AfterValidator(str.lower)]
SqlName = Annotated[str, _matching(r"[A-Za-z0-9_]{1,200}", "use letters, digits and underscores")]
Address = Annotated[str, _matching(r"[\w.\[\]:-]+:\d+( *, *[\w.\[\]:-]+:\d+)*", "give host:port")]
_PROJECT = r"[a-z0-9][a-z0-9.:-]*"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class KafkaSettings(_Section):
    bootstrap_servers: Address | None = None
    prefix: Name = "coretally"
    partitions: int = Field(8, ge=1, le=1000)
    replication_factor: int | None = Field(None, ge=1)
    session_timeout: Annotated[Seconds, Field(ge=1, le=300)] = 20
    tls: bool = False
    ca_file: Path | None = None
    username: str | None = None
    password_file: Path | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.username) != bool(self.password_file):
            raise ValueError("set both username and password_file, or neither")
        if self.ca_file and not self.tls:
            raise ValueError("ca_file needs tls = true")
        return self

    def password(self) -> SecretStr | None:
        if self.password_file is None:
            return None
        try:
            return SecretStr(self.password_file.read_text(encoding="utf-8-sig").rstrip("\r\n"))
        except OSError as error:
            raise SetupError(f"kafka.password_file: cannot read {self.password_file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise SetupError(f"kafka.password_file: {self.password_file} is not UTF-8 text") from None


class BrokerSettings(_Section):
    port: int = Field(0, ge=0, le=65535)
    maven_mirror: str | None = None
    jars_dir: Path | None = None
    java: Path | None = None


class SlurmSettings(_Section):
    since: Annotated[datetime, BeforeValidator(utc_moment)] | None = None
    interval: Period = 60
    lag: Seconds = 120
    overlap: Seconds = 3600
    sweep_interval: Period = 86400
    sweep_depth: Seconds = 7 * 86400
    slice: Annotated[Seconds, Field(ge=1)] = 86400
    timeout: Period = 600
    bin_dir: Path | None = None


class StoreSettings(_Section):
    path: Path | None = None


class JobView(_Section):
    """A view of one cluster with the columns of slurm-gcp's load_bq.py."""

    cluster: Cluster
    site: Name | None = None
    name: SqlName | None = None
    cluster_id: str | None = None
    job_db_uuid: Literal["INT64", "STRING"] | None = None
    existing_table: Annotated[str, _matching(rf"({_PROJECT}\.)?\w+\.[\w-]+", "give [project.]dataset.table")] | None = (
        None
    )
    existing_tz: Annotated[str, _matching(r"[\w/+-]+", "give a zone such as America/Chicago")] = "UTC"


class BigQuerySettings(_Section):
    project: Annotated[str, _matching(_PROJECT, "give a Google Cloud project id")]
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


class Sinks(_Section):
    store: StoreSettings | None = None
    bigquery: BigQuerySettings | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, sink in self if sink is not None] or ["store"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CORETALLY_", env_nested_delimiter="__", extra="forbid", coerce_numbers_to_str=True
    )

    version: Literal[1] = 1
    site: Name = "local"
    central: bool = True
    state_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("coretally"))
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
    kafka: KafkaSettings = Field(default_factory=KafkaSettings)
    broker: BrokerSettings = Field(default_factory=BrokerSettings)
    slurm: dict[Cluster, SlurmSettings] = {}
    sinks: Sinks = Field(default_factory=Sinks)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings  # the file's values are passed to __init__

    @property
    def store_path(self) -> Path:
        return (self.sinks.store and self.sinks.store.path) or self.state_dir / "store.duckdb"


def config_file(given: Path | None = None) -> Path | None:
    """The file named on the command line or in the environment, else `./coretally.toml` if it exists."""
    if named := given or os.environ.get(FILE_VARIABLE):
        return Path(named).absolute()
    return DEFAULT_FILE.absolute() if DEFAULT_FILE.exists() else None


def load(path: Path | None) -> Settings:
    """Relative paths in the settings start from the file's folder."""
    values: dict[str, Any] = {}
    try:
        if path:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if reserved := [key for key in values if key.startswith("_")]:
            raise SetupError(f"{path}: {reserved[0]}: no such setting")
        settings = Settings(**values)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} is not valid TOML in UTF-8: {error}") from None
    except SettingsError as error:
        raise SetupError(f"a CORETALLY_ variable is wrong: {error}") from None
    except ValidationError as error:  # its own text would repeat the values, which may be secret
        problems = "".join(f"\n  {_describe(problem)}" for problem in error.errors())
        raise SetupError(f"wrong settings in {path or 'the environment'} or a CORETALLY_ variable:{problems}") from None
    _anchor_paths(settings, path.parent if path else Path.cwd())
    return settings


def _describe(problem: Any) -> str:
    where = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    message = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{where}: {message.removeprefix('Value error, ')}"


def _anchor_paths(section: BaseModel, base: Path) -> None:
    for name, value in section:
        if isinstance(value, Path):
            setattr(section, name, base / value.expanduser())
        for inner in value.values() if isinstance(value, dict) else [value]:
            if isinstance(inner, BaseModel):
                _anchor_paths(inner, base)
