"""The centre's own topics, cut short or damaged on a real broker."""

import pytest

from coretally import client
from tests.support.chunks import chunk
from tests.support.damage import cut, flip_byte
from tests.support.samples import job
from tests.support.statement_lines import publish_lines, statement
from tests.support.waiting import wait_for

pytestmark = pytest.mark.faults


def start_of_last_transaction(deployment, topic):
    offsets = [message.offset() for message in deployment.messages(topic)]
    return max(offset for offset in offsets if offset - 1 not in offsets)


@pytest.mark.parametrize("name", ["usage", "g1.observations", "g1.changelog"])
def test_a_cut_under_running_stages_stops_the_worker_by_name_and_a_replay_mends_it(ledger, broker, deployment, name):
    topic = deployment.topics.named(name)
    ledger.import_and_meter(2)
    ledger.wait_for_the_store(100)
    ledger.run("explain", "1")  # which indexes `usage`
    first = start_of_last_transaction(deployment, topic)
    with broker.stopped() as data:
        cut(data, topic, first)
    status, text = ledger.verdict()
    assert status == 2 and f"Kafka has lost the end of {topic} partition 0. `coretally replay`" in text
    # In one transaction both files could take the lost offsets, and the worker looks only when it gets a message.
    observations = deployment.topics.of_generation(1, "observations")
    before = len(deployment.messages(observations))
    ledger.import_files(1)
    wait_for(lambda: len(deployment.messages(observations)) > before, "intake", seconds=150)
    ledger.import_files(1)
    with pytest.raises(AssertionError, match="gave up"):
        ledger.wait(lambda: False, "a stage to stop")
    ledger.stop()
    assert topic in ledger.run("reconcile", "--wait", 0, status=1).err

    ledger.replay_and_promote()
    if name == "usage":
        ledger.run("sink", "store", "--rebuild")
    ledger.wait_for_the_store(200)
    assert sorted(int(row["job_id"]) for row in deployment.usage()) == list(range(1, 201))
    wait_for(lambda: ledger.verdict()[0] == 0, "status to be OK")
    ledger.run("reconcile")
    if name == "usage":
        indexed = ledger.run("reconcile", "--from", "2020-01-01").err
        assert "an index is made again" in indexed and "usage: 200 versions" in indexed


def test_observations_that_were_lost_before_the_meters_read_them_are_missed_and_mended(ledger, broker, deployment):
    topic = deployment.topics.of_generation(1, "observations")
    ledger.import_and_meter(1)
    ledger.stop()
    ledger.import_files(1)
    with deployment.running("intake"):
        wait_for(lambda: len(deployment.messages(topic)) == 2, "intake")
    first = start_of_last_transaction(deployment, topic)
    with broker.stopped() as data:
        cut(data, topic, first)
    missed = f"CRITICAL: offsets 1 to 1 of {ledger.raw} were lost on their way to the meters"
    assert ledger.verdict()[1].startswith(missed)
    ledger.import_and_meter(1)
    assert ledger.verdict()[1].startswith(missed)
    ledger.wait(lambda: ledger.report_warns_of_a_loss("hpc"), "the report's warning")
    ledger.replay_and_promote()
    assert ledger.billed() == list(range(1, 151))
    ledger.wait(lambda: not ledger.report_warns_of_a_loss("hpc"), "the end of the warning")
    ledger.run("losses")


def test_a_transaction_that_has_lost_its_marker_is_named_and_a_replay_gets_past_it(ledger, broker, deployment):
    topics = deployment.topics.usage, deployment.topics.statements
    ledger.import_and_meter(2)
    ledger.stop()
    publish_lines(deployment.cluster, statement("2026-11", "1.00"))
    markers = {topic: deployment.cluster.end_offsets(topic, [0])[0] - 1 for topic in topics}
    with broker.stopped() as data:
        for topic, marker in markers.items():
            cut(data, topic, marker)
    for topic in topics:
        named = f"lost the end of a transaction in {topic} partition 0"
        wait_for(lambda named=named: named in ledger.verdict()[1], "the verdict")
    ledger.replay_and_promote()
    assert ledger.billed() == list(range(1, 101))
    ledger.run("losses")


@pytest.mark.parametrize(("stage", "name"), [("intake", "raw.uni.hpc"), ("stream", "g1.observations")])
def test_damaged_input_is_never_skipped_and_its_stage_is_stuck(ledger, broker, deployment, stage, name):
    topic = deployment.topics.named(name)
    ledger.import_files(3)
    if stage == "stream":
        with deployment.running("intake"):
            wait_for(lambda: len(deployment.messages(topic)) == 3, "intake")
        ledger.import_files(1)
    second = deployment.messages(topic)[1].offset()
    with broker.stopped() as data:
        flip_byte(data, topic, second)
    deployment.feed("lab", "hpc", chunk(job(1000)))
    ledger.wait(lambda: f"{stage} is stuck: {topic} partition 0 is damaged" in ledger.verdict()[1], "the verdict")
    if stage == "intake":  # the other site goes on
        ledger.wait(lambda: ledger.billed() == [*range(1, 51), 1000], "the other site's job")
        # Its trouble lifts for a moment when the sound message before the damage goes through.
        failed = ledger.wait(lambda: (done := ledger.cli("health", stage)).status == 1 and done, "the health check")
        assert f"{topic} partition 0 is damaged" in failed.err
    else:
        assert set(ledger.billed()) <= set(range(1, 51))


def test_a_damaged_record_leaves_the_sink_stuck_and_every_command_says_where(ledger, broker, deployment):
    usage = deployment.topics.usage
    ledger.import_and_meter(3)
    ledger.stop()
    second = deployment.messages(usage)[50].offset()
    with broker.stopped() as data:
        flip_byte(data, usage, second)
    deployment.settings.store_path.unlink()
    where = f"{usage} partition 0 is damaged"
    ledger.wait(lambda: where in ledger.cli("health", "sink-store").err, "the sink to be stuck")
    status, text = ledger.verdict()
    assert status == 2 and f"sink-store is stuck: {where}" in text and "catching up" not in text
    report = ledger.run("report", "--format", "jsonl", status=1)
    assert report.rows[0]["jobs"] == 50 and where in report.err
    assert where in ledger.run("reconcile", status=1).err

    deployment.configure(state_dir="elsewhere")  # as on another machine
    assert where in ledger.verdict()[1]
    with client.usage(follow=False) as records:
        given, errors = [], []
        while len(errors) < 3:  # a caller that goes on after an error must not get past the damage
            try:
                given += records.poll(5)
            except client.Error as error:
                errors.append(str(error))
            assert not records.finished
        assert sorted(int(record.job_id) for record in given) == list(range(1, 51))
        assert all(where in error for error in errors)
