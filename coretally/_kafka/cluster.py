"""Ask one deployment's Kafka about its topics and offsets, and create or change topics."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    OffsetSpec,
    ResourceType,
)
from confluent_kafka.cimpl import NewTopic

from coretally._config.kafka import KafkaSettings
from coretally._kafka import topic_admin
from coretally._kafka.connection import REQUEST_SECONDS as REQUEST_SECONDS
from coretally._kafka.connection import Connection
from coretally._kafka.topics import Topics
from coretally._runtime.errors import DamagedError, DeniedError, SetupError, TransientError
from coretally._runtime.native import never_destroyed as _immortal

T = TypeVar("T")
Place = tuple[str, int]  # a topic and a partition

_CONNECT_SECONDS = 10
_TRIAL_SECONDS = 2
_ANSWER_SECONDS = REQUEST_SECONDS + 10
_UNANSWERED = (KafkaError._TIMED_OUT, KafkaError._WAIT_COORD)


class TopicInfo(NamedTuple):
    id: str
    partitions: int


def _by_partition(offsets: Mapping[Place, int]) -> dict[int, int]:
    return {number: offset for (_, number), offset in offsets.items()}


class Cluster(Connection):
    def __init__(self, settings: KafkaSettings, address: str) -> None:
        super().__init__(settings, address)
        self.topics = Topics(settings.prefix)
        self._onlookers: dict[tuple[str, bool], Consumer] = {}
        self._has_answered = False

    @cached_property
    def admin(self) -> AdminClient:
        return _immortal(self._new_admin())

    def _new_admin(self) -> AdminClient:
        # With sparse connections, a call that needs a broker which is down tries it thousands of times a second.
        return AdminClient(self._options() | {"enable.sparse.connections": False})

    def _renew_admin(self) -> None:
        """Change to a new admin client if that reaches Kafka. After a broker's restart, the old one may never again.

        The old one stays open, because another thread may be using it.
        """
        with contextlib.suppress(KafkaException):
            new = self._new_admin()
            asked = new.describe_topics(TopicCollection([self.topics.usage]), request_timeout=_TRIAL_SECONDS)
            with contextlib.suppress(TimeoutError):
                error = asked[self.topics.usage].exception(2 * _TRIAL_SECONDS)
                if error is None or error.args[0].code() > 0:  # the client's own errors are negative
                    self.admin = _immortal(new)
                    return
            threading.Thread(target=new.__exit__, args=[None] * 3, daemon=True).start()

    def close_admin(self) -> None:
        """Close the admin client. This may never return, so call it on a thread that can be left behind."""
        if (admin := vars(self).pop("admin", None)) is not None:
            admin.__exit__(None, None, None)

    def answer(self, reply: Future[Any]) -> Any:
        """Wait for an admin call's result. If a client that has worked times out, it may be replaced."""
        try:
            result = reply.result(_ANSWER_SECONDS)
        except TimeoutError:
            self._renew_admin()
            raise TransientError(self.explain(f"a request has had no answer for {_ANSWER_SECONDS} s")) from None
        except KafkaException as error:
            if self._has_answered and error.args[0].code() == KafkaError._TIMED_OUT:
                self._renew_admin()
            raise
        self._has_answered = True
        return result

    def topic_names(self) -> list[str]:
        """List the topics. This also tests whether the cluster can be reached."""
        try:
            return sorted(self.admin.list_topics(timeout=_CONNECT_SECONDS).topics)
        except KafkaException as error:
            self.admin.poll(0)
            raise TransientError(self.explain(error)) from error

    def raw_topics(self, site: str = "") -> list[str]:
        """List the raw topics that this client may see, of one site or of all."""
        own = self.topics.of_site(site)
        return [topic for topic in self.topic_names() if self.topics.is_raw(topic) and topic.startswith(own)]

    def describe(self, topic: str) -> TopicInfo | None:
        return self.describe_all([topic]).get(topic)

    def existing(self, topic: str) -> TopicInfo:
        """Describe one of the centre's topics, and raise if it has not been created."""
        if (info := self.describe(topic)) is None:
            raise SetupError(f"there is no topic {topic} yet; `coretally up` creates it")
        return info

    def require_unchanged(self, topic: str, known: TopicInfo) -> None:
        """Raise if the topic has been made again or has gained partitions, since its offsets then mean nothing."""
        if self.describe(topic) != known:
            raise TransientError(f"{topic} has changed while it was being read")

    def describe_all(self, topics: Iterable[str]) -> dict[str, TopicInfo]:
        """Describe those of the topics that exist."""
        names, existing = list(topics), {}
        replies = self.admin.describe_topics(TopicCollection(names), request_timeout=_CONNECT_SECONDS) if names else {}
        for topic, reply in replies.items():
            try:
                found = self.answer(reply)
                existing[topic] = TopicInfo(str(found.topic_id), len(found.partitions))
            except KafkaException as error:
                if error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    raise self.denied(f"use {topic}") from error
                if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    self.admin.poll(0)
                    raise TransientError(self.explain(error)) from error
        return existing

    def may_not_create(self, topic: str) -> DeniedError:
        remedy = "`coretally stage add`"
        if self.topics.is_raw(topic):
            remedy = "`coretally site add {} --source {}`".format(*self.topics.site_and_source(topic))
        return self.denied(f"create {topic}, which is missing. The centre's administrator makes it with {remedy}")

    def ensure_topic(self, topic: str, partitions: int, config: Mapping[str, str]) -> TopicInfo:
        """Create the topic unless it exists. An existing topic is left as it is.

        Raises SetupError if the cluster refuses or ignores a setting that the topic needs.
        """
        if info := self.describe(topic):
            return info
        topic_admin.create(self, topic, partitions, config)
        return self.soon(lambda: self.describe(topic), f"{topic} was created but has gone")

    def delete_topics(self, topics: Iterable[str]) -> list[str]:
        """Delete the topics, and return those that existed."""
        names = sorted(self.describe_all(topics))
        for reply in (self.admin.delete_topics(names, request_timeout=REQUEST_SECONDS) if names else {}).values():
            self.answer(reply)
        return self.soon(lambda: None if self.describe_all(names) else names, "deleted topics have not gone")

    def configure_topic(self, topic: str, config: Mapping[str, str]) -> None:
        topic_admin.configure(self, topic, config)

    def configs_of(self, topics: Iterable[str]) -> dict[str, dict[str, str]]:
        """Fetch each topic's settings. Topics whose settings this client may not see are left out."""
        resources, configs = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics], {}
        replies = self.admin.describe_configs(resources, request_timeout=REQUEST_SECONDS) if resources else {}
        for resource, reply in replies.items():
            try:
                configs[resource.name] = {
                    name: e.value for name, e in self.answer(reply).items() if e.value is not None
                }
            except KafkaException as error:
                if error.args[0].code() != KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    raise
        return configs

    def require_rights(self, topic: str, *operations: str) -> None:
        """Raise unless this client may do these things to the topic, or may create it if it is missing."""
        try:
            if self.describe(topic) is None:
                [reply] = self.admin.create_topics([NewTopic(topic, 1)], validate_only=True).values()
                self.answer(reply)
                return
            [reply] = self.admin.describe_topics(TopicCollection([topic]), include_authorized_operations=True).values()
            allowed = self.answer(reply).authorized_operations
        except KafkaException as error:
            if error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise self.may_not_create(topic) from error
            if error.args[0].code() in topic_admin.REFUSALS:  # of the cluster's defaults, and only after the rights
                return
            raise SetupError(f"{topic}: {self.explain(error)}") from error
        if lacking := set(operations) - {operation.name for operation in allowed}:
            raise self.denied(f"{' or '.join(sorted(lacking)).lower()} {topic}")

    def start_offsets(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return _by_partition(self.starts_of([(topic, number) for number in partitions]))

    def starts_of(self, places: Collection[Place]) -> dict[Place, int]:
        return self._offsets(places, OffsetSpec.earliest(), IsolationLevel.READ_UNCOMMITTED)

    def end_offsets(self, topic: str, partitions: Iterable[int], *, settled: bool = False) -> dict[int, int]:
        return _by_partition(self.ends_of([(topic, number) for number in partitions], settled=settled))

    def ends_of(self, places: Collection[Place], *, settled: bool = False) -> dict[Place, int]:
        """Fetch the high watermarks, or with `settled` the offsets before which no transaction is still open."""
        level = IsolationLevel.READ_COMMITTED if settled else IsolationLevel.READ_UNCOMMITTED
        return self._offsets(places, OffsetSpec.latest(), level)

    def is_in_range(self, place: Place, offset: int) -> bool:
        """Whether a reader can go on from this offset, which may be the partition's end."""
        return self.starts_of([place])[place] <= offset <= self.ends_of([place])[place]

    def offset_at(self, topic: str, seconds: float) -> int:
        """Find the first offset of partition 0 that is stamped at or after that time, or its end if there is none."""
        end, at = self.end_offsets(topic, [0])[0], TopicPartition(topic, 0)
        spec = OffsetSpec.for_timestamp(max(0, round(seconds * 1000)))
        try:
            offset: int = self.answer(self.admin.list_offsets({at: spec}, request_timeout=REQUEST_SECONDS)[at]).offset
        except KafkaException as error:
            if error.args[0].code() == KafkaError.INVALID_MSG:  # the broker reads its log to find a time
                raise damage_in(topic, 0, error.args[0]) from None
            raise
        if offset < -1:
            raise TransientError(self.explain(f"cannot learn the offsets of {topic}"))
        return end if offset == -1 else offset

    def group_offsets(
        self, group: str, topic: str, partitions: Iterable[int], *, stable: bool = False
    ) -> dict[int, int]:
        return _by_partition(self.committed(group, [(topic, number) for number in partitions], stable=stable))

    def committed(self, group: str, places: Collection[Place], *, stable: bool = False) -> dict[Place, int]:
        """Fetch the group's committed offsets. With `stable`, wait until no transaction is about to change them.

        A consumer that never joins asks for them. While a group has no coordinator, as after a broker's start, the
        admin client's call can crash the process, or time out from then on.
        """
        if (group, stable) not in self._onlookers:
            level = "read_committed" if stable else "read_uncommitted"
            self._onlookers[group, stable] = _immortal(self.consumer(group, {"isolation.level": level}))
        onlooker = self._onlookers[group, stable]
        onlooker.poll(0)
        try:
            found = onlooker.committed([TopicPartition(*place) for place in places], REQUEST_SECONDS) if places else []
        except KafkaException as error:
            if error.args[0].code() in _UNANSWERED:
                self.topic_names()  # raises in an outage. Otherwise the consumer may be stranded
                self._onlookers.pop((group, stable), None)  # it stays open, because another thread may be using it
            raise
        if errors := [at.error for at in found if at.error]:
            raise KafkaException(errors[0])
        return {(at.topic, at.partition): at.offset for at in found if at.offset >= 0}

    def _offsets(self, places: Collection[Place], spec: Any, level: IsolationLevel) -> dict[Place, int]:
        wanted, topics = {TopicPartition(*place): spec for place in places}, sorted({topic for topic, _ in places})

        def ask() -> dict[Place, int] | None:
            replies = self.admin.list_offsets(wanted, isolation_level=level, request_timeout=REQUEST_SECONDS)
            try:
                found = {(at.topic, at.partition): self.answer(reply).offset for at, reply in replies.items()}
                # When the connection is lost, librdkafka can answer -1001 with no error.
                return found if all(offset >= 0 for offset in found.values()) else None
            except KafkaException as error:
                self._note_error(error.args[0])  # a partition that is new or moving fails in many ways
                for topic in topics:
                    self.admin.list_topics(topic, REQUEST_SECONDS)  # or a stale leader epoch is sent for ever
                return None

        return self.soon(ask, f"cannot learn the offsets of {', '.join(topics[:3])}") if places else {}

    def soon(self, attempt: Callable[[], T | None], failure: str) -> T:
        """Repeat `attempt` until it returns something other than None. Raises TransientError if that takes too long."""
        deadline = time.monotonic() + REQUEST_SECONDS
        while (result := attempt()) is None:
            if time.monotonic() > deadline:
                raise TransientError(self.explain(failure))
            time.sleep(0.05)
        return result


def damage_in(topic: str, partition: int, error: KafkaError) -> DamagedError:
    """Return the error for a partition whose log cannot be read."""
    return DamagedError(
        f"{topic} partition {partition} is damaged on the broker's disk ({error.str()}), so nothing after that place "
        "can be read. Have the broker copy the partition again from a sound replica, or restore a backup. If "
        "only its end is torn, the broker drops that when it starts without `.kafka_cleanshutdown` in its data folder",
        topic,
    )
