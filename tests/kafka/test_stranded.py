"""Consumers that have forgotten every broker. One that was never told of any stands in for them."""

import contextlib

import pytest
from confluent_kafka import KafkaException

from coretally import client
from coretally._kafka import bookmarks, cluster, stranded, tail
from coretally._kafka.connection import Connection
from coretally._runtime.errors import TransientError
from coretally._streams.intake.inbox import Inbox
from tests.support.samples import record
from tests.support.sinks import running_sink
from tests.support.waiting import wait_for


@pytest.fixture
def strand(monkeypatch):
    """Call it with a group, and the next consumer of that group has no brokers."""
    groups, make = [], Connection.consumer

    def consumer(self, group, extra=None):
        if group in groups:
            groups.remove(group)
            extra = {**(extra or {}), "bootstrap.servers": ""}
        return make(self, group, extra)

    monkeypatch.setattr(Connection, "consumer", consumer)
    monkeypatch.setattr(stranded, "_REPORT_SECONDS", 0.2)
    return groups.append


def test_a_sink_starts_again(deployment, strand):
    deployment.configure(sinks={"store": {}})
    deployment.publish(record(1))
    strand(deployment.topics.sink_group("store"))
    with running_sink(deployment, "store"):
        wait_for(lambda: deployment.stored_count() == 1, "the store")


def test_intake_starts_again(deployment, strand):
    strand(group := deployment.topics.named("intake"))
    with (
        contextlib.closing(Inbox(deployment.cluster, group)) as inbox,
        pytest.raises(TransientError, match="forgotten"),
    ):
        wait_for(lambda: inbox.fetch(0.1), "intake to notice")


@pytest.mark.parametrize("group", ["g", None])
def test_a_subscription_goes_on_where_it_was(deployment, strand, group):
    def job_ids():
        return [each.job_id for each in wait_for(lambda: records.poll(0.1), "a record")]

    deployment.publish(record(1))
    with client.usage(group) as records:
        assert job_ids() == ["1"]
        assert group is None or records.commit()
        strand(records._reader._group or deployment.topics.reader_group)
        records._reader._replace_consumer()
        deployment.publish(record(2))
        assert job_ids() == ["2"]


def test_a_consumer_that_is_kept_for_questions_fails_only_once(deployment, strand, monkeypatch):
    deployment.publish(record(1))
    place, group = (deployment.topics.usage, 0), deployment.topics.reader_group
    with bookmarks.Prober(deployment.cluster) as prober, contextlib.closing(tail.Tail(deployment.cluster)) as follower:
        for module, ask in (
            (bookmarks, lambda: prober.from_offsets({place: 0})),
            (tail, lambda: follower.next_times({place: 0})),
            (cluster, lambda: deployment.cluster.committed(group, [place])),
        ):
            strand(group)
            with monkeypatch.context() as patch, pytest.raises((KafkaException, TransientError)):
                patch.setattr(module, "REQUEST_SECONDS", 1)
                ask()
            assert isinstance(ask(), dict)
