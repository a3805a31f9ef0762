"""A raw topic that has lost its end, on a real broker whose files are cut."""

import time

import pytest

from tests.support.damage import cut
from tests.support.fake_slurm import FakeSlurm
from tests.support.pilots import HOUR, live_poll, pilot
from tests.support.samples import job

pytestmark = pytest.mark.faults


@pytest.mark.parametrize("offsets", ["kept", "expired"])
def test_what_is_imported_after_a_cut_is_billed_and_nothing_is_retracted(ledger, broker, deployment, offsets):
    ledger.import_files(4)
    ledger.wait_for_the_store(200)
    ledger.stop()
    with broker.stopped() as data:
        cut(data, ledger.raw, 1)
    lost = f"CRITICAL: Kafka has lost offsets 1 to 3 of {ledger.raw}"
    assert ledger.verdict()[1].startswith(lost)
    ledger.import_files(4)  # so that the topic grows past where it was read to
    if offsets == "expired":
        deployment.delete_group(deployment.topics.of_generation(1, "intake"))
    ledger.wait_for_the_store(400)
    assert ledger.billed() == list(range(1, 401))
    status, text = ledger.verdict()
    assert status == 2 and lost.removeprefix("CRITICAL: ") in text
    assert [name in text for name in ("file0", "file1", "file3", "file4")] == [False, True, True, False]
    ledger.wait(lambda: ledger.report_warns_of_a_loss("hpc"), "the report's warning")
    if offsets == "expired":
        return
    assert "lost offsets 1 to 3" in ledger.run("reconcile", status=1).err
    said = ledger.run("replay").err
    assert "Kafka lost raw offsets 1 to 3" in said and "may stay missing" not in said
    assert ledger.diff("--records") == []
    ledger.run("replay", "promote")
    assert len(deployment.usage()) == 400
    assert ledger.run("losses", status=1).err.endswith("open losses: 4\n")

    ledger.run("import", "sacct", *(deployment.folder / f"file{number}.txt" for number in (1, 2, 3)))
    ledger.run("losses", "--accept", "imported again")
    ledger.import_files(1)
    ledger.wait_for_the_store(450)
    assert ledger.verdict()[0] == 0
    ledger.wait(lambda: not ledger.report_warns_of_a_loss("hpc"), "the end of the warning")
    assert "a loss has been accepted: imported again" in ledger.run("reconcile").err
    assert len(deployment.usage()) == 450


def test_an_import_into_a_damaged_log_fails_and_the_loss_is_named(ledger, broker):
    ledger.import_files(4)
    ledger.wait_for_the_store(200)
    ledger.stop()
    with broker.stopped() as data:
        cut(data, ledger.raw, 1, noticed=False)
    failed = ledger.run("import", "sacct", ledger.new_file(), status=1)
    assert f"{ledger.raw} partition 0 is damaged" in failed.err and "published" not in failed.err
    status, text = ledger.verdict()
    assert status == 2, text
    with broker.stopped() as data:  # Kafka now drops the damaged part, with the import that it acknowledged
        (data / ".kafka_cleanshutdown").unlink(missing_ok=True)
    status, text = ledger.verdict()
    assert status == 2 and f"lost offsets 1 to 3 of {ledger.raw}" in text and "coretally losses --accept" in text
    assert "lost offsets 1 to 3" in ledger.run("reconcile", status=1).err


def test_running_stages_go_on_and_the_producer_sends_again_what_intake_never_read(ledger, broker, deployment):
    slurm, now = FakeSlurm(deployment.folder), int(time.time())
    times = {"Submit": now - 200, "Start": now - 110, "End": now - 10}
    deployment.configure(slurm={"hpc": {"bin_dir": str(slurm.bin_dir), "lag": 0, "sweep_depth": "1h", "squeue": False}})
    slurm.add(job(1, **times))
    ledger.run("produce", "--once")
    ledger.wait_for_the_store(1)
    ledger.kill("intake")
    end = deployment.cluster.end_offsets(ledger.raw, [0])[0]
    slurm.add(job(2, **times))
    ledger.run("produce", "--once")
    with broker.stopped() as data:
        cut(data, ledger.raw, end)
    ledger.run("produce", "--once")
    ledger.wait_for_the_store(2)
    assert "uni/hpc: Kafka lost polls in the last day" in ledger.verdict()[1]

    with broker.stopped() as data:  # now under a running intake
        cut(data, ledger.raw, 0)
    slurm.add(job(3, **times))
    for _ in range(2):  # one run could fill just the lost offsets, and intake looks only when it gets a message
        ledger.run("produce", "--once")
    ledger.wait_for_the_store(3)
    assert ledger.billed() == [1, 2, 3]


def test_a_replay_keeps_a_pilots_time_and_forgets_an_exclusion_of_the_lost_offsets(ledger, broker, deployment):
    deployment.configure(rules={"pilots": {"split_after": "1h"}})
    for hours in range(4):
        ledger.feed("pool", *live_poll(hours * HOUR, pilot()))
    ledger.import_files(2)
    ledger.settle()
    ledger.run("replay", "--exclude", "uni/hpc:1", "--reason", "a mistake")
    ledger.run("replay", "promote")
    ledger.settle()
    ledger.run("replay")
    ledger.stop()
    with broker.stopped() as data:
        cut(data, ledger.raw, 1)
        cut(data, deployment.topics.raw("uni", "pool"), 2)
    assert "since the replay began" in ledger.run("replay", "diff", status=2).err
    assert "since the replay began" in ledger.run("replay", "promote", status=2).err
    ledger.run("replay", "discard")
    ledger.import_files(1)
    for hours in range(4, 7):
        ledger.feed("pool", *live_poll(hours * HOUR, pilot()))
    ledger.settle()
    assert "excluded" not in ledger.run("replay").err
    assert ledger.diff("--records") == []
    ledger.run("replay", "promote")
    ledger.feed("pool", *live_poll(7 * HOUR, pilot()), *live_poll(100 * HOUR, []))
    ledger.settle()
    records = ledger.current()
    assert sum(row["core_seconds"] for row in records if row["kind"] == "pilot") == 8 * 7 * HOUR
    assert sorted(int(row["job_id"]) for row in records if row["kind"] == "job") == [*range(1, 51), *range(101, 151)]
