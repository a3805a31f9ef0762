"""One test for each repair in `streams/worker/faust_app.py`, on a real Faust app and real Kafka."""

import asyncio
import time
from types import SimpleNamespace

import psutil
import pytest
from aiokafka.errors import KafkaTimeoutError

from coretally._kafka.central import open_ledger
from coretally._streams.worker.faust_app import App, store_of
from tests.support.deployment import Deployment


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.05)


@pytest.fixture(scope="module")
def seen(kafka, tmp_path_factory):
    """What an app does with a changelog that has a record, and input with an aborted and a fatal message."""
    deployment = Deployment(kafka, tmp_path_factory.mktemp("faust"), partitions=1)
    ledger = open_ledger(deployment.cluster)
    deployment.write(ledger.changelog, b"1", b"2", b"3", key=b'"key"')
    producer = deployment.cluster.producer({"transactional.id": ledger.group + "-test"})
    producer.init_transactions()
    for values in ([b"a", b"b"], [b"aborted"], [b"fatal"]):
        producer.begin_transaction()
        for value in values:
            producer.produce(ledger.observations, value)
        producer.flush()
        producer.abort_transaction() if b"aborted" in values else producer.commit_transaction()
    seen = SimpleNamespace(messages=[], failures=[], flowing_at_seek=[])

    async def handle(message):
        seen.messages.append(message)
        if message.value == b"fatal":
            raise ZeroDivisionError

    async def run():
        listening = set(psutil.Process().net_connections())
        # Unrepaired, Faust recovers only if a fetch has told it the changelog's end by then; the delay ensures it.
        settings = {"datadir": deployment.folder, "topic_partitions": 1, "stream_recovery_delay": 2}
        app = App(ledger.group, broker=f"kafka://{kafka}", **settings)
        table = app.Table(
            "meters", partitions=1, changelog_topic=app.topic(ledger.changelog, acks=False, internal=True)
        )
        app.consume(ledger.observations, handle, seen.failures.append)
        seek = app.consumer.perform_seek

        async def watched_seek():
            seen.flowing_at_seek.append(app.consumer.flow_active)
            await seek()

        app.consumer.perform_seek = watched_seek
        starting = asyncio.ensure_future(app.start())
        await until(lambda: b"fatal" in [message.value for message in seen.messages])
        seen.first_pass, seen.first_failures = list(seen.messages), list(seen.failures)
        seen.flowing_at_seek.clear()
        await app.consumer._thread.call_thread(app.consumer._thread._consumer._coordinator.request_rejoin)
        await until(lambda: seen.flowing_at_seek and not app.rebalancing)
        seen.fetch_wait_ms = app.consumer._thread._consumer._fetcher._fetch_max_wait_ms
        seen.stored = store_of(table, 0).get(b'"key"')
        seen.faust_s_writers = dict(app.producer._transaction_producers)
        seen.listening = [c for c in set(psutil.Process().net_connections()) - listening if c.status == "LISTEN"]
        await app.stop()
        await starting

    asyncio.run(run())
    return seen


def test_aborted_input_is_not_seen(seen):
    assert [message.value for message in seen.first_pass] == [b"a", b"b", b"fatal"]


def test_faust_opens_no_transaction_of_its_own(seen):
    assert seen.faust_s_writers == {}


def test_faust_does_not_recover_the_store(seen):
    assert seen.stored is None


def test_fetching_stays_off_until_the_seek_after_a_rebalance_is_done(seen):
    assert set(seen.flowing_at_seek) == {False}


def test_each_message_names_the_one_fetched_before_it_and_the_end_of_its_fetch(seen):
    assert [(m.offset, m.previous) for m in seen.first_pass] == [(0, -1), (1, 0), (5, 1)]
    assert (seen.first_pass[0].last, seen.first_pass[-1].last) == (False, True)


def test_a_failure_is_not_swallowed_by_a_restart_of_the_agent(seen):
    assert [type(failure) for failure in seen.first_failures] == [ZeroDivisionError]


def test_a_backlog_does_not_wait_long_for_a_fetch_of_idle_partitions(seen):
    assert seen.fetch_wait_ms <= 250


def test_faust_listens_on_no_port(seen):
    assert seen.listening == []


@pytest.mark.filterwarnings("ignore::faust.exceptions.AlreadyConfiguredWarning")
@pytest.mark.parametrize(
    ("step", "failure"),
    [("perform_seek", None), ("earliest_offsets", KafkaTimeoutError), ("seek_wait", TimeoutError)],
)
def test_a_rebalance_is_finished_although_one_of_its_steps_has_outlasted_the_time_out(deployment, step, failure):
    """In an outage, a step raises its own time-out or is cut off by Faust's, whichever is first."""
    ledger, messages, tries = open_ledger(deployment.cluster), [], []
    deployment.write(ledger.observations, b"a")

    async def handle(message):
        messages.append(message.value)

    async def run():
        app = App(ledger.group, broker=f"kafka://{deployment.cluster.address}", datadir=deployment.folder)
        app.Table("meters", partitions=2, changelog_topic=app.topic(ledger.changelog, acks=False, internal=True))
        app.consume(ledger.observations, handle, print)
        call, usual = getattr(app.consumer, step), app.conf.broker_request_timeout

        async def unanswered_once(*arguments):
            tries.append(step)
            if len(tries) > 1:
                return await call(*arguments)
            app.conf.broker_request_timeout = usual
            if failure:
                raise failure
            return await asyncio.Event().wait()

        async def shorten_the_next_wait(*_, **__):
            if not (failure or tries):
                app.conf.broker_request_timeout = 0.2

        setattr(app.consumer, step, unanswered_once)
        app.on_rebalance_complete.connect(shorten_the_next_wait)
        starting = asyncio.ensure_future(app.start())
        try:
            await until(lambda: messages)
        finally:
            await app.stop()
            await starting

    asyncio.run(run())
    assert messages == [b"a"] and len(tries) > 1


@pytest.mark.faults
def test_partitions_that_the_leader_did_not_know_of_are_soon_assigned(deployment):
    """The topic is made late. A leader that starts while the brokers are down can know as little."""
    topic, assignments = deployment.topics.named("late"), []

    async def ignore(_):
        pass

    async def note(_, partitions, **__):
        assignments.append([at.partition for at in partitions])

    async def run():
        app = App(topic, broker=f"kafka://{deployment.cluster.address}", datadir=deployment.folder)
        app.consume(topic, ignore, print)
        app.on_partitions_assigned.connect(note)
        starting = asyncio.ensure_future(app.start())
        try:
            await until(lambda: assignments)
            deployment.cluster.ensure_topic(topic, 1, {})
            await until(lambda: assignments[-1])
        finally:  # or Faust's thread would keep a failed test from ending
            await app.stop()
            await starting

    asyncio.run(run())
    assert (assignments[0], assignments[-1]) == ([], [0])
