"""Settings for the way into Kafka, and for the local broker."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from coretally._config.values import Address, Name, Seconds, Section, secret_in


class KafkaSettings(Section):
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
        return secret_in(self.password_file, "kafka.password_file") if self.password_file else None


class BrokerSettings(Section):
    port: int = Field(0, ge=0, le=65535)
    maven_mirror: str | None = None
    jars_dir: Path | None = None
    java: Path | None = None
