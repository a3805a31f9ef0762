"""Statement lines reach BigQuery once, and are never mixed with those of another close."""

import json
import os
import re
import signal
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from msgspec.structs import replace

from coretally._runtime import troubles
from coretally._schemas.billing.statements import StatementLine
from coretally._sinks.bigquery.statements import rows, writer
from tests.sinks.bigquery.test_faults import lost_reply, written_but_called_invalid
from tests.support.bigquery_fake import Code
from tests.support.samples import ROOT, record
from tests.support.statement_lines import publish_lines, statement
from tests.support.waiting import wait_for

NOVEMBER, DECEMBER = statement("2026-11", "1.20", "0.10", "-0.30"), statement("2026-12", "7.00", "8.00")


@pytest.fixture(autouse=True)
def _looks_often(monkeypatch):
    monkeypatch.setattr(writer, "_LOOK_SECONDS", 0.1)
    monkeypatch.setattr(troubles, "_state", troubles._State(None))


def wait_until_it_has(target, lines):
    wait_for(lambda: len(target.statement_lines()) >= len(lines), f"{len(lines)} lines in BigQuery")
    assert target.statement_lines() == lines


def stuck_for():
    return "".join(trouble.cause for trouble in troubles.of_this_process() if trouble.lasting)


def findings(cli):
    outcome = cli("reconcile", "--only", "bigquery", "--wait", "0", "--format", "jsonl")
    found = [(row["problem"], row["detail"]) for row in map(json.loads, outcome.out.splitlines())]
    assert outcome.status == bool(found)
    return found


def test_every_field_has_a_column_and_a_price_is_cut_only_past_eighteen_places():
    assert ["format", *rows.COLUMNS] == list(StatementLine.__struct_fields__)
    [line] = statement("2026-11", "1", price=Decimal("123456789012.0000000000000000017"))
    assert rows.value_of(line, "price") == Decimal("123456789012.000000000000000002")


def test_lines_arrive_whole_and_exact_and_a_deleted_table_is_filled_again(target, monkeypatch):
    cluster, table = target.deployment.cluster, f"{target.name}.statement_lines"
    grant = {"type": "credit", "payer": None, "path": (), "quantity": None, "price": None, "reason": "it's `é`\n"}
    lines = statement("2026-10", "-12345678901234567890.123456", "0E-2", **grant, lacking=("a", "b"))
    lines += statement("2026-11", "1E+3", price=Decimal("1.2345678901E-8"))
    publish_lines(cluster, statement("2026-09", "99.00"), killed=True)
    publish_lines(cluster, lines)
    is_deleted, tend = threading.Event(), writer.StatementWriter.tend

    def tend_once_until_deleted(self):
        tend(self)
        if self._table.find():  # so that no look sees the table that it has made
            is_deleted.wait(60)

    monkeypatch.setattr(writer.StatementWriter, "tend", tend_once_until_deleted)
    with target.sink():
        wait_until_it_has(target, lines)
        assert target.clients.rest.get_table(table).labels == {"coretally_format": "1"}
        target.clients.rest.delete_table(table)
        is_deleted.set()
        wait_until_it_has(target, lines)
        expiring = target.clients.rest.get_table(table)
        expiring.expires = datetime.now(UTC) + timedelta(days=60)
        target.clients.rest.update_table(expiring, ["expires"])
        publish_lines(cluster, DECEMBER)
        wait_until_it_has(target, lines + DECEMBER)
        wait_for(lambda: target.clients.rest.get_table(table).expires is None, "the expiry to be removed")
    [sql] = re.findall(r"(?s)```sql\n(SELECT payer.*?)```", (ROOT / "docs/sinks/bigquery.md").read_text())
    due = target.query(sql.replace("coretally.statement_lines", "`$.statement_lines`"))
    assert due == [{"payer": "physics", "currency": "EUR", "due": 1000}]


@pytest.mark.faults
def test_no_line_is_repeated_after_unknown_outcomes_a_restart_or_lost_offsets(faulty, fake, monkeypatch):
    monkeypatch.setattr(rows, "REQUEST_BYTES", 1)  # a line in each request
    deployment = faulty.deployment
    fake.faults.extend([lost_reply, lambda write, _: write(), written_but_called_invalid])
    publish_lines(deployment.cluster, NOVEMBER)
    with faulty.sink():
        wait_until_it_has(faulty, NOVEMBER)
    deployment.delete_group(deployment.topics.sink_group("bigquery"))
    publish_lines(deployment.cluster, DECEMBER)
    with faulty.sink():
        wait_until_it_has(faulty, NOVEMBER + DECEMBER)
    assert [stream.finalized for stream in fake.streams.values() if stream.rows] == [True] * 3


@pytest.mark.faults
def test_a_month_that_was_closed_again_is_not_mixed_in_and_a_rebuild_keeps_the_old_lines(faulty, fake, cli):
    deployment = faulty.deployment
    again = statement("2026-11", "1.20", "0.15", "-0.30", "4.00", closed_at=datetime(2026, 12, 9, tzinfo=UTC))
    publish_lines(deployment.cluster, NOVEMBER + DECEMBER)
    with faulty.sink():
        wait_until_it_has(faulty, NOVEMBER + DECEMBER)
        deployment.delete_topic(deployment.topics.statements)
        publish_lines(deployment.cluster, again)
        wait_for(lambda: "2026-11/1: lines is 3 and should be 4" in stuck_for(), "the sink to say so")
        deployment.publish(record(1))
        wait_for(lambda: faulty.count() == 1, "usage to go on")
        assert faulty.statement_lines() == NOVEMBER + DECEMBER
        assert "FAILED  statements in bigquery" in cli("check").out
        found = findings(cli)
        assert [problem for problem, _ in found] == ["different"] * 3 + ["extra"] * 2 + ["missing"]
        assert "amount is 0.1" in found[1][1]

        assert "statement_lines_2 has the 4 lines" in cli("sink", "bigquery", "--rebuild").err
        publish_lines(deployment.cluster, DECEMBER)
        wait_until_it_has(faulty, again + DECEMBER)
        wait_for(lambda: not stuck_for(), "the trouble to end")
    assert faulty.statement_lines("statement_lines_1") == NOVEMBER + DECEMBER


@pytest.mark.faults
def test_changed_rows_are_found_and_a_rebuild_mends_them_through_a_fault(faulty, fake, cli, monkeypatch):
    monkeypatch.setattr(rows, "REQUEST_BYTES", 1)
    monkeypatch.setattr(writer, "_COMPARE_SECONDS", 1)  # the emulator's tables show no sign of a deleted row
    publish_lines(faulty.deployment.cluster, NOVEMBER)
    with faulty.sink():
        wait_until_it_has(faulty, NOVEMBER)
        faulty.query("DELETE FROM `$.statement_lines` WHERE line = 2")
        wait_until_it_has(faulty, NOVEMBER)
    assert findings(cli) == []
    assert "statements were right" in cli("sink", "bigquery", "--rebuild").err
    faulty.query("UPDATE `$.statement_lines` SET rate = 'other' WHERE line = 1")
    faulty.query("INSERT INTO `$.statement_lines` SELECT * FROM `$.statement_lines` WHERE line = 3")
    assert findings(cli) == [
        ("different", "statement line 2026-11/1: rate is other and should be standard"),
        ("extra", "statement line 2026-11/3: a second row"),
    ]
    fake.faults.append(written_but_called_invalid)
    assert cli("sink", "bigquery", "--rebuild").status == 0
    assert (faulty.statement_lines(), list(fake.faults)) == (NOVEMBER, [])
    faulty.clients.rest.delete_table(f"{faulty.name}.statement_lines_2")
    assert cli("sink", "bigquery", "--rebuild").status == 0
    assert faulty.statement_lines() == NOVEMBER


@pytest.mark.faults
def test_a_line_that_cannot_be_written_is_never_passed_over_and_usage_goes_on(faulty, fake):
    deployment, fake.refuse = faulty.deployment, b"poison"
    publish_lines(deployment.cluster, [NOVEMBER[0], replace(NOVEMBER[1], owner="poison"), NOVEMBER[2]])
    with faulty.sink():
        wait_for(lambda: "refuses line 2 of the statement of 2026-11" in stuck_for(), "the refusal")
        deployment.write(deployment.topics.statements, b'{"format": 2}')
        wait_for(lambda: "upgrade coretally" in stuck_for(), "the request to upgrade")
        deployment.publish(record(1))
        wait_for(lambda: faulty.count() == 1, "usage to go on")
    assert faulty.statement_lines() == []


@pytest.mark.faults
def test_a_paused_sink_s_lines_in_flight_cannot_land_after_its_successor_s(faulty, fake):
    deployment, arrived, release, replies = faulty.deployment, threading.Event(), threading.Event(), []

    def delayed(write, context):
        arrived.set()
        release.wait(120)
        replies.append(write())
        return replies[0]

    fake.faults.append(delayed)
    publish_lines(deployment.cluster, NOVEMBER)
    paused = deployment.start("sink", "bigquery")
    assert arrived.wait(90)
    os.kill(paused.pid, signal.SIGSTOP)
    with faulty.sink():
        wait_until_it_has(faulty, NOVEMBER)
        release.set()
        wait_for(lambda: replies, "the late append")
        os.kill(paused.pid, signal.SIGCONT)
        publish_lines(deployment.cluster, DECEMBER)
        wait_until_it_has(faulty, NOVEMBER + DECEMBER)
    assert replies[0].error.code == Code.INVALID_ARGUMENT.value[0]


@pytest.mark.faults
def test_a_sink_that_was_paused_before_it_named_its_stream_writes_nothing(faulty):
    program = """if True:
        import os, signal, sys
        from coretally._cli import main
        from coretally._sinks.bigquery.statements.writer import StatementWriter
        commit = StatementWriter._commit
        def after_a_pause(*arguments):
            StatementWriter._commit = commit
            print("pausing", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            commit(*arguments)
        StatementWriter._commit = after_a_pause
        main()
    """
    deployment = faulty.deployment
    publish_lines(deployment.cluster, NOVEMBER)
    paused = deployment.start_program(program, "sink", "bigquery", "-c", deployment.config)
    wait_for(lambda: "pausing" in deployment.log(), "the pause")
    with faulty.sink():
        wait_until_it_has(faulty, NOVEMBER)
        os.kill(paused.pid, signal.SIGCONT)
        wait_for(lambda: "statements are not delivered" in deployment.log(), "Kafka to refuse its commit")
    assert faulty.statement_lines() == NOVEMBER
