"""What is stored of a replay, as JSON on `generations`. It is kept after the replay has been promoted or discarded."""

from datetime import datetime
from enum import StrEnum
from typing import Literal, Self

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from coretally._schemas.control.accounts import Cut
from coretally._schemas.control.bookmarks import Bookmark
from coretally._schemas.control.rules import Limit
from coretally._schemas.record import Origin

_CLOCK_SLACK_SECONDS = 3600


class Phase(StrEnum):
    """How far a replay has come."""

    STARTING = "starting"  # its topics are being made
    REPLAYING = "replaying"
    FENCING = "fencing"  # the old generation may no longer write, and this one reads the last of the raw data
    RELAYING = (
        "relaying"  # this one writes, and the promotion publishes that with the differences. There is no way back
    )
    PUBLISHING = "publishing"  # neither may write
    PROMOTED = "promoted"
    DISCARDED = "discarded"


class _Stored(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of what is stored. A release that does not know a field stops, rather than replay without it."""


class Exclusion(_Stored, frozen=True, omit_defaults=True):
    """Raw messages that are set aside unread, from `first` to `last` inclusive."""

    topic: str
    topic_id: str
    first: int
    last: int
    reason: str
    made: datetime
    received: int | None = None  # when the broker took the last. If Kafka loses them, later ones get their offsets

    def covers(self, topic_id: str, offset: int, received: int = 0) -> bool:
        """Whether a message is among them. Earlier releases kept only `made`, by a clock that is not the broker's."""
        latest = self.made.timestamp() + _CLOCK_SLACK_SECONDS if self.received is None else self.received
        return topic_id == self.topic_id and self.first <= offset <= self.last and received <= latest

    def overlaps(self, origin: Origin) -> bool:
        return (
            origin.topic_id == self.topic_id and self.first <= origin.last_offset and origin.first_offset <= self.last
        )


class Loss(_Stored, frozen=True):
    """Raw messages that Kafka no longer had when the replay began."""

    topic: str
    topic_id: str
    before: int | None  # the first offset that is left; None if the topic has been deleted
    until: int | None  # when the first poll that is left was made; None if there is none
    cut: Cut | UnsetType = UNSET  # messages that were lost from its end. `until` is then just after the last of them

    def covers(self, topic_id: str, first: int, last: int) -> bool:
        """Whether any raw offset from `first` to `last` is among them."""
        if topic_id != self.topic_id:
            return False
        return self.before is None or first < self.before or bool(self.cut and self.cut.covers(first, last))


class Replay(_Stored, frozen=True, kw_only=True):
    """One replay's scope, rules and phase."""

    format: Literal[1] = 1
    number: int  # of its generation
    base: int  # the generation that was live when it began
    phase: Phase
    began: datetime
    ended: datetime | None = None
    limit: Limit | None = None
    rules: str  # their digest at the start. Once it is live, `rules --apply` changes only the generation's digest
    exclusions: tuple[Exclusion, ...] = ()
    losses: tuple[Loss, ...] = ()
    in_doubt: bool | UnsetType = UNSET  # beside those, Kafka had lost some of `usage` or of the live table
    # The last message of each partition of `usage` when it was seeded, if it was, and then at its promotion.
    published: dict[int, Bookmark] | UnsetType = UNSET
    # While it takes over: by feed and partition, the offset of its own topic at which the old generation was fenced.
    relayed_from: dict[str, dict[int, int]] | UnsetType = UNSET

    @property
    def is_open(self) -> bool:
        return self.phase not in (Phase.PROMOTED, Phase.DISCARDED)

    @property
    def is_taking_over(self) -> bool:
        """Whether its promotion is under way."""
        return self.phase in (Phase.FENCING, Phase.RELAYING, Phase.PUBLISHING)

    @property
    def has_published(self) -> bool:
        """Whether its promotion is under way, and some of its records may be on `usage`."""
        return self.phase in (Phase.RELAYING, Phase.PUBLISHING)

    @property
    def may_write(self) -> bool:
        """Whether its stages may write to its own topics."""
        return self.phase in (Phase.REPLAYING, Phase.FENCING, Phase.RELAYING)

    def fencing(self, offsets: dict[str, dict[int, int]]) -> Self:
        return replace(self, phase=Phase.FENCING, relayed_from=offsets)

    def first_offset_of(self, topic_id: str) -> int:
        """Return the offset at which the replay starts to read a raw topic."""
        return next((loss.before or 0 for loss in self.losses if loss.topic_id == topic_id), 0)
