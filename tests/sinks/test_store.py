"""The DuckDB sink on real Kafka, and `coretally report`."""

import csv
import io

import duckdb
import pytest

from coretally.schemas import _avro
from coretally.sinks._store import database
from coretally.sinks._store.frames import frame_of
from tests.support.samples import as_json, at, comparable, record
from tests.support.waiting import wait_for

HOUR = 3600


def test_each_version_arrives_once_across_kills_and_report_works_meanwhile(deployment, cli):
    sent = [record(n, name="größe\0'\"", supersedes=("x",) * (n % 2), start_time=None) for n in range(50)]
    sent += [record(1, revision=2, change="corrected", attributes={}), record(2, revision=2, change="retracted")]
    for start, end in ((0, 30), (30, 52)):
        sink = deployment.start("sink", "store")
        deployment.publish(*sent[start:end])
        wait_for(lambda end=end: len(deployment.stored()) >= end, "the records")
        assert cli("report", "--format", "jsonl").rows[0]["jobs"] == {30: 30, 52: 49}[end]
        second = cli("sink", "store")
        assert (second.status, "another sink" in second.err) == (2, True)
        sink.kill()
        sink.wait()
    assert sorted(deployment.stored(), key=str) == sorted(map(as_json, sent), key=str)
    assert comparable(deployment.stored("usage_current")) == comparable(map(as_json, [sent[0], *sent[3:51]]))


@pytest.mark.parametrize("change", ["record_id = 'another'", "kafka_offset = kafka_offset + 100"])
def test_a_store_that_is_of_a_history_which_kafka_has_lost_is_refused(deployment, change):
    deployment.publish(*map(record, range(4)))
    sink = deployment.start("sink", "store")
    wait_for(lambda: len(deployment.stored()) == 4, "the records")
    sink.terminate()
    sink.wait()
    with database.try_writing(deployment.settings.store_path) as db:
        db.execute(f"UPDATE usage_versions SET {change}")
    assert (deployment.start("sink", "store").wait(90), "--rebuild" in deployment.log()) == (2, True)


def test_long_records_fit_the_store_s_memory_limit(deployment):
    deployment.publish(*(record(n, name=f"{n:08}" * 25_000) for n in range(600)))
    sink = deployment.start("sink", "store")
    wait_for(lambda: sink.poll() is not None or len(deployment.stored()) == 600, "the records")
    sink.terminate()
    assert (sink.wait(), len(deployment.stored())) == (0, 600)


def test_rows_and_offsets_are_one_transaction(deployment):
    deployment.publish(*map(record, range(10)))
    deployment.settings.state_dir.mkdir()
    with database.try_writing(deployment.settings.store_path) as db:  # make the last statement of a write fail
        db.execute("ALTER TABLE positions ALTER next_offset TYPE DATE USING NULL")
    assert deployment.start("sink", "store").wait(90) == 1
    assert (deployment.stored(), "cannot write the store" in deployment.log()) == ([], True)


def test_a_damaged_message_is_set_aside_and_a_deleted_store_is_filled_again(deployment):
    deployment.publish(*map(record, range(5)))
    deployment.write(deployment.topics.usage, b"junk", _avro.encode(record(9))[:40])
    deployment.publish(*map(record, range(5, 9)))
    for _ in range(2):
        sink = deployment.start("sink", "store")
        wait_for(lambda: len(deployment.stored()) == 9 and len(deployment.rejects()) >= 2, "the records")
        sink.terminate()
        assert sink.wait() == 0
        deployment.settings.store_path.unlink()


@pytest.fixture
def report(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("CORETALLY_STATE_DIR", str(tmp_path))

    def run(records, *arguments, form="jsonl"):
        (tmp_path / "store.duckdb").unlink(missing_ok=True)
        with database.try_writing(tmp_path / "store.duckdb") as db:
            db.register(
                "batch", frame_of([_avro.encode(r) for r in records], "id", [0] * len(records), range(len(records)))
            )
            db.execute("INSERT INTO usage_versions BY NAME SELECT * FROM batch")
        return cli("report", *arguments, "--format", form)

    return run


def test_totals_count_only_what_is_current_and_billed_here(report):
    records = [
        record(1, core_seconds=1.0),
        record(1, revision=2),
        record(2, user="bob", cpu_seconds=1800.0),
        record(3, billed_elsewhere=True),
        record(4),
        record(4, revision=2, change="retracted"),
    ]
    figures = {"jobs": 1, "core_hours": 2, "gpu_hours": 1, "cpu_known": 1, "idle_core_hours": None}
    assert report(records, "--by", "site,user,project,day").rows == [
        {
            "site": "uni",
            "user": user,
            "project": "astro",
            "day": "2026-01-01",
            "cpu_hours": cpu,
            "cpu_efficiency": cpu / 2,
        }
        | figures
        for user, cpu in (("ada", 1.5), ("bob", 0.5))
    ]


def test_a_run_of_unknown_size_or_length_is_not_passed_over_in_silence(report):
    unknown = {"core_seconds": None, "gpu_seconds": None}
    outcome = report(
        [record(1), record(2, **unknown), record(3, end_time=None, **unknown), record(4, core_seconds=None)]
    )
    assert (outcome.rows[0]["core_hours"], outcome.err) == (
        2,
        "runs of unknown size or length, which add no hours: 2\n",
    )


def test_totals_by_workflow_and_name(report):
    records = [record(1, workflow_id="w"), record(2, workflow_id="w"), record(3, workflow_id="w", name="plot")]
    rows = report(records, "--by", "workflow_id,name").rows
    assert [(row["workflow_id"], row["name"], row["core_hours"]) for row in rows] == [("w", "fit", 4), ("w", "plot", 2)]


def test_unknown_cpu_time_is_not_zero(report):
    unknown = record(2, cpu_seconds=None, gpu_seconds=None, user="bob")
    [together] = report([record(1), unknown]).rows
    assert (together["core_hours"], together["cpu_efficiency"], together["cpu_known"]) == (4, 0.75, 0.5)
    alone = report([record(1), unknown], "--by", "user").rows[1]
    assert (alone["cpu_hours"], alone["cpu_efficiency"], alone["gpu_hours"], alone["cpu_known"]) == (
        None,
        None,
        None,
        0,
    )


LONG = record(1, start_time=at(18 * HOUR), end_time=at(60 * HOUR), core_seconds=84.0 * HOUR)  # 2 cores, 6 + 24 + 12 h


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--by", "day"], [(0, 12), (0, 48), (1, 24)]),
        (["--by", "month"], [(1, 84)]),
        (["--from", "2026-01-02", "--to", "2026-01-03"], [(0, 48)]),
        (["--by", "day", "--from", "2026-01-02T12:00"], [(0, 24), (1, 24)]),
        (["--by", "day", "--to", "2026-01-02T01:00+01:00"], [(0, 12)]),
        (["--from", "2026-02-01"], []),
        (["--by", "", "--from", "2026-02-01"], []),
    ],
)
def test_usage_is_spread_over_the_time_in_which_it_happened(report, arguments, expected):
    assert [(row["jobs"], pytest.approx(row["core_hours"])) for row in report([LONG], *arguments).rows] == expected


def test_runs_that_end_at_midnight_or_never_started_are_counted_once(report):
    records = [
        record(1, start_time=at(23 * HOUR), end_time=at(24 * HOUR)),
        record(2, start_time=None, core_seconds=0.0),
    ]
    assert [(r["day"], r["jobs"], r["core_hours"]) for r in report(records, "--by", "day").rows] == [
        ("2026-01-01", 1, 2),
        ("2026-01-02", 1, 0),
    ]


def test_users_text_stays_text(report):
    records = [record(1, user="=HYPERLINK(1)"), record(2, user="\x1b[2J[bold]x\x9b")]
    assert "\\x1b[2J[bold]x\\x9b" in report(records, "--by", "user", form="table").out
    assert [row["user"] for row in csv.DictReader(io.StringIO(report(records, "--by", "user", form="csv").out))][1] == (
        "'=HYPERLINK(1)"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--by", 'user" FROM x --'], "cannot total by"),
        (["--from", "yesterday"], "2026-01-31"),
        (["--from", "2026-01-01", "--to", "2026-01-01"], "next day"),
    ],
)
def test_a_wrong_call(report, arguments, cause):
    outcome = report([record(1)], *arguments)
    assert (outcome.status, cause in outcome.err) == (2, True)


def test_a_missing_or_newer_store_is_explained(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CORETALLY_STATE_DIR", str(tmp_path))
    assert "there is no store" in cli("report").err
    with duckdb.connect(tmp_path / "store.duckdb") as db:
        db.execute("CREATE TABLE store_format AS SELECT 2 AS version")
    assert "upgrade coretally" in cli("report").err


def test_a_pilot_is_one_job_however_many_slices_it_has_and_its_idle_time_is_shown(report):
    def piece(hour, partial=False, **attributes):
        times = {"start_time": at(3600 * hour), "end_time": at(3600 * hour + 3600)}
        return record(hour, kind="pilot", partial=partial, **times, attributes=attributes)

    records = [
        record(9),
        piece(0, partial=True, idle_core_seconds="3600"),
        piece(1, idle_core_seconds="1800"),
        piece(2, resumed="true"),
    ]
    rows = report(records, "--by", "kind").rows
    assert [(row["kind"], row["jobs"], row["core_hours"], row["idle_core_hours"]) for row in rows] == [
        ("job", 1, 2, None),
        ("pilot", 1, 6, 1.5),
    ]
