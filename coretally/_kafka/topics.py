"""The names of a deployment's topics and groups, and the settings that each topic needs."""

from dataclasses import dataclass

FOREVER = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
RAW = FOREVER | {"message.timestamp.type": "LogAppendTime"}  # caps a poll's time
COMPACTED = {"cleanup.policy": "compact"}
TOMBSTONE_SECONDS = 7 * 86400
CHANGELOG = COMPACTED | {"delete.retention.ms": str(TOMBSTONE_SECONDS * 1000), "segment.bytes": str(64 << 20)}
COUNTS = COMPACTED | {
    "segment.ms": "3600000",
    "segment.bytes": str(4 << 20),
}  # compacted soon, so quick to read


@dataclass(frozen=True, slots=True)
class Topics:
    prefix: str

    def raw(self, site: str, source: str) -> str:
        return f"{self.prefix}.raw.{site}.{source}"

    @property
    def raw_pattern(self) -> str:
        return rf"^{self.prefix}\.raw\.[a-z0-9-]+\.[a-z0-9-]+$"

    def site_and_source(self, raw_topic: str) -> tuple[str, str]:
        _, _, site, source = raw_topic.split(".")
        return site, source

    @property
    def usage(self) -> str:
        return f"{self.prefix}.usage"

    @property
    def lifecycle(self) -> str:
        return f"{self.prefix}.lifecycle"

    @property
    def workflows(self) -> str:
        return f"{self.prefix}.workflows"

    @property
    def rejects(self) -> str:
        return f"{self.prefix}.rejects"

    @property
    def schemas(self) -> str:
        return f"{self.prefix}.schemas"

    @property
    def generations(self) -> str:
        return f"{self.prefix}.generations"

    @property
    def gratia(self) -> str:
        return f"{self.prefix}.gratia"

    def sink_group(self, name: str) -> str:
        return f"{self.prefix}.sink.{name}"

    def of_generation(self, generation: int, name: str) -> str:
        """An internal topic, group, transactional id or state folder."""
        return f"{self.prefix}.g{generation}.{name}"
