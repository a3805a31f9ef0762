"""`usage` or the meters' table is lost together with raw data, on a real broker whose files are cut."""

from itertools import pairwise

import pytest

from coretally._kafka.central import open_ledger
from tests.support.books import content
from tests.support.chunks import chunk
from tests.support.damage import cut
from tests.support.ledger import Ledger
from tests.support.pilots import HOUR, live_poll, pilot
from tests.support.samples import job, step
from tests.support.tasks import log, task, tes_poll

pytestmark = pytest.mark.faults

PARTITIONS = range(3)
PILOTS = [f"p{number}" for number in range(6)]


@pytest.fixture
def ledger(deployment, cli):
    rules = {"pilots": {"split_after": "1h"}, "map": [{"vo": "cms"}]}
    deployment.configure(kafka={"partitions": len(PARTITIONS)}, rules=rules)
    return Ledger(deployment, cli)


def poll_pool(ledger, hours):
    for hour in hours:
        ledger.feed("pool", *live_poll(hour * HOUR, [ad for name in PILOTS for ad in pilot(name, heard=hour * HOUR)]))


def settled_ends(ledger, topic):
    ledger.settle()
    return ledger.deployment.cluster.end_offsets(topic, PARTITIONS)


def runs_and_tasks(rows):
    return content(row for row in rows if row["kind"] != "pilot")


def open_losses(ledger):
    return [row["text"] for row in ledger.cli("losses", "--format", "jsonl").rows if row["state"] == "open"]


def test_a_replay_restores_what_raw_rows_or_the_table_still_give_and_lists_the_doubt(ledger, broker, deployment):
    topic = deployment.topics.usage
    ledger.feed("hpc", chunk(job(1)))
    ledger.feed(
        "tes", tes_poll(20, task("RUNNING", log(10), id="early"), task("RUNNING", log(5, 8), log(9), id="twice"))
    )
    poll_pool(ledger, [1, 2])
    first_ends = settled_ends(ledger, topic)
    poll_pool(ledger, [3, 4, 5])  # one partition alone loses these slices, so that later ones remain
    ends = settled_ends(ledger, topic) | {0: first_ends[0]}
    ledger.feed("hpc", chunk(job(1), step(1, MaxRSS=5), job(2)), chunk(job(3)))
    done = {"early": [log(5, 4000)], "twice": [log(5, 8), log(9, 4000)]}  # the first id rests on the lost start, 10
    ledger.feed("tes", tes_poll(5000, *(task("COMPLETE", *logs, id=key) for key, logs in done.items())))
    ledger.feed("tes", tes_poll(6000, task("COMPLETE", log(5000, 5500), id="late")))
    poll_pool(ledger, [6, 7])
    ledger.settle()
    billed = runs_and_tasks(ledger.current())
    assert len(billed) == 7
    ledger.stop()
    ledger.expire("hpc", 2)
    ledger.expire("tes", 2)
    with broker.stopped() as data:
        for number, end in ends.items():
            cut(data, topic, end, number)
        cut(data, deployment.topics.raw("uni", "pool"), 6)

    assert "records of uni/hpc, uni/pool, uni/tes may stay missing" in ledger.run("replay").err
    ledger.run("replay", "promote")
    poll_pool(ledger, [8])
    ledger.feed("pool", *live_poll(100 * HOUR, []))
    ledger.settle()
    # Only the table knew job 2, and it cannot say whether the replay would have given it.
    assert runs_and_tasks(ledger.current()) == {key: row for key, row in billed.items() if row["job_id"] != "2"}
    slices = [(row["job_id"], row["start_time"], row["end_time"]) for row in ledger.current() if row["kind"] == "pilot"]
    hours = [f"2026-01-01T{hour:02}:00:00Z" for hour in range(9)]
    assert sorted(slices) == [(f"slot1@{name}", *span) for name in PILOTS for span in pairwise(hours)]

    ledger.run("replay")
    assert ledger.diff("--records") == []
    ledger.run("replay", "promote")
    doubts = [text.split()[2] for text in open_losses(ledger) if "may be missing or out of date" in text]
    assert doubts == ["uni/hpc", "uni/pool", "uni/tes"]
    assert ledger.verdict()[0] == 2
    with deployment.running("sink", "store"):
        ledger.wait(lambda: deployment.stored_count() and ledger.report_warns_of_a_loss("hpc"), "the report's warning")
        ledger.feed("hpc", chunk(job(2)))
        ledger.settle()
        assert runs_and_tasks(ledger.current()) == billed
        ledger.run("losses", "--accept", "imported again")
        ledger.wait(lambda: not ledger.report_warns_of_a_loss("hpc"), "the end of the warning")
    ledger.run("reconcile", "--only", "raw")


def test_what_only_cut_polls_had_shown_stands_or_is_restored_from_the_table(ledger, broker, deployment):
    usage = deployment.topics.usage
    ledger.feed("pool", *live_poll(HOUR, pilot(heard=HOUR)), *live_poll(2 * HOUR, pilot(heard=2 * HOUR)))
    ledger.feed("tes", tes_poll(20, task("RUNNING", log(10))), tes_poll(5000, task("COMPLETE", log(10, 4000))))
    ledger.settle()
    lost = {message.partition() for message in deployment.messages(usage)}  # with the first slice, and the task
    ledger.feed("pool", *live_poll(9 * HOUR, pilot(heard=9 * HOUR)), *live_poll(20 * HOUR, []))
    ledger.settle()
    ledger.stop()
    with broker.stopped() as data:
        for number in lost:
            cut(data, usage, 0, number)
        cut(data, deployment.topics.raw("uni", "pool"), 2)
        cut(data, deployment.topics.raw("uni", "tes"), 1)
    left = content(ledger.current())
    assert left and {row["kind"] for row in left.values()} == {"pilot"}
    ledger.run("replay")
    assert [(row["change"], row["new"]) for row in ledger.diff("--records")] == [("created", 2 * 3990)]
    ledger.run("replay", "promote")
    ledger.feed("pool", *live_poll(30 * HOUR, []))
    ledger.settle()
    assert content(row for row in ledger.current() if row["kind"] == "pilot") == left


def test_a_table_that_is_behind_usage_takes_nothing_back(ledger, broker, deployment):
    changelog = deployment.topics.of_generation(1, "changelog")
    ledger.feed("hpc", chunk(job(1)))
    ledger.feed("pool", *live_poll(1200, pilot(heard=1200)))
    ends = settled_ends(ledger, changelog)
    ledger.feed("hpc", chunk(job(1), step(1, MaxRSS=5)))
    ledger.feed("pool", *live_poll(1800, pilot(heard=1800)), *live_poll(10 * HOUR, []))
    ledger.settle()
    billed = content(ledger.current())
    assert sorted(row["wall_seconds"] for row in billed.values()) == [100, 1800]
    ledger.stop()
    with broker.stopped() as data:
        for number, end in ends.items():
            cut(data, changelog, end, number)
        for source in ("hpc", "pool"):
            cut(data, deployment.topics.raw("uni", source), 1)
    ledger.replay_and_promote()
    ledger.feed("pool", *live_poll(20 * HOUR, []))
    ledger.settle()
    assert content(ledger.current()) == billed
    assert len([text for text in open_losses(ledger) if "may be missing or out of date" in text]) == 2


def test_a_replay_begins_again_if_usage_loses_what_its_seeds_take_for_billed(ledger, broker, deployment):
    ledger.feed("tes", tes_poll(20, task("RUNNING", log(10))), tes_poll(5000, task("COMPLETE", log(10, 4000))))
    ledger.settle()
    ledger.stop()
    ledger.expire("tes", 1)
    assert "may stay missing" not in ledger.run("replay").err
    deployment.delete_topic(deployment.topics.usage)
    assert ["usage has been deleted. Create it again" in text for text in open_losses(ledger)] == [True]
    open_ledger(deployment.cluster)  # as any stage that starts
    for command in ("diff", "promote"):
        assert f"the end of {deployment.topics.usage} since the replay" in ledger.run("replay", command, status=2).err
    ledger.run("replay", "discard")
    ledger.run("replay")
    assert [(row["change"], row["new"]) for row in ledger.diff("--records")] == [("created", 2 * 3990)]
    ledger.run("replay", "promote")
    assert [row["core_seconds"] for row in ledger.current()] == [2 * 3990]
