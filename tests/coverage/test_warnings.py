"""What `report` and `allocations` say of a store whose coverage is given by hand. There is no broker."""

import time

import pytest
import tomli_w

from coretally import _config
from coretally._reports.allocations import balances
from coretally._reports.coverage import period_coverage, uncovered_in
from coretally._reports.totals import Query, store_tables
from coretally._reports.viewer import Viewer
from coretally._schemas.coverage.sources import SourceCoverage
from coretally._sinks.store.coverage.note import CoverageNote, note_path, write_note
from coretally._sinks.store.coverage.open_work import as_parquet, rows_of, write_open_work
from tests.support.samples import T0, at, record
from tests.support.store import add_to_store

DAY = 86400
JANUARY = "--from", "2026-01-01", "--to", "2026-02-01"
WEEK = T0 + 20 * DAY + 7200, T0 + 27 * DAY + 7200
HPC, POOL = SourceCoverage("uni", "hpc", [WEEK]), SourceCoverage("grid", "pool", [(T0, T0 + 10 * DAY)])
SEVEN_DAYS = [
    record(n, start_time=at(n * DAY + 7200), end_time=at((n + 1) * DAY + 7200), core_seconds=10.0 * DAY)
    for n in range(20, 27)
]
PILOT = record(
    99, record_id="grid:htcondor:pool:p", reporter="grid", source="pool", site="river", kind="pilot", project=None
)
ASTRO = {"name": "Stars", "when": {"project": "astro"}, "since": "2026-01-01", "core_hours": 5000}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    add_to_store(path := tmp_path_factory.mktemp("store") / "store.duckdb", [*SEVEN_DAYS, PILOT])
    return path


@pytest.fixture
def settings(stored, tmp_path):
    values = {"state_dir": str(stored.parent), "reports": {"allocations": [ASTRO]}}
    (tmp_path / "coretally.toml").write_text(tomli_w.dumps(values))
    write_open_work(stored, as_parquet(rows_of([])))
    write_note(stored, CoverageNote(sources=[POOL, HPC], as_of=time.time()))
    return _config.load(tmp_path / "coretally.toml")


def test_a_report_names_the_time_that_is_not_covered_and_still_succeeds(cli, settings):
    outcome = cli("report", *JANUARY, "--where", "site=uni", "--format", "jsonl")
    assert (outcome.status, outcome.rows[0]["core_hours"]) == (0, 1680)
    assert outcome.err.splitlines()[0] == (
        "these totals may be short, because uni/hpc is not covered from 2026-01-01T00:00:00Z to 2026-01-21T02:00:00Z, "
        "nor from 2026-01-28T02:00:00Z to 2026-02-01T00:00:00Z"
    )
    assert cli("report", "--from", "2026-01-22", "--to", "2026-01-28", "--where", "site=uni").err == ""
    assert "uni/hpc is not covered before 2026-01-21T02:00:00Z" in cli("report").err


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("project=astro", ["grid/pool", "uni/hpc"]),
        ("site=river", ["grid/pool"]),
        ("kind=job", ["uni/hpc"]),
        ("source=x", []),
        ("reporter!=grid", ["uni/hpc"]),
        ("source~p*", ["grid/pool"]),
        ("kind!=job", ["grid/pool"]),
        ("project!~a*", ["grid/pool", "uni/hpc"]),
    ],
)
def test_only_the_sources_that_could_add_to_a_total_are_named(cli, settings, where, expected):
    said = cli("report", *JANUARY, "--where", where).err
    assert [name for name in ("grid/pool", "uni/hpc") if name in said] == expected


def test_a_site_is_warned_of_a_source_that_reports_for_it_but_is_not_told_which(settings):
    note, now = CoverageNote(sources=[POOL, HPC], as_of=T0 + 40 * DAY), T0 + 40 * DAY
    with store_tables(settings.store_path) as tables:
        found = period_coverage(tables, Query(start=T0, viewer=Viewer.of_site("river")), note, settings, now)
    assert (found.whole, found.uncovered) == (False, [])
    assert found.warnings == [
        "these totals may be short, because another site that reports some of this usage has not covered the period"
    ]


def test_an_open_loss_is_shown_with_the_figures_that_its_source_could_add_to(cli, settings):
    sources = [SourceCoverage(each.site, each.source, [(0, 1 << 40)]) for each in (POOL, HPC)]
    note = CoverageNote(sources=sources, as_of=time.time(), open_losses=[("grid", "pool")])
    write_note(settings.store_path, note)
    assert "may be short, because Kafka has lost data of grid/pool;" in cli("report", *JANUARY).err
    assert cli("report", *JANUARY, "--where", "site=uni").err == ""
    checked = cli("allocations", "--check")
    assert checked.status == 3 and "Stars: it may have used more, because Kafka has lost data of grid/" in checked.out
    with store_tables(settings.store_path) as tables:
        found = period_coverage(tables, Query(viewer=Viewer.of_site("river")), note, settings, time.time())
    assert not found.whole and ["lost data of another source;" in text for text in found.warnings] == [True]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"as_of": T0}, "the store is behind: it was last up to date at 2026-01-01T00:00:00Z"),
        ({"as_of": None}, "the store has yet to catch up"),
        ({"topic_id": "id", "positions": {0: 5}}, "the store is behind its note"),
        ({"sources": []}, "uni/hpc is not covered"),
        (b"{", "cannot be read"),
        (None, "coverage is not known"),
    ],
)
def test_a_store_that_is_behind_or_has_no_note_is_never_taken_for_whole(cli, settings, fields, cause):
    note_path(settings.store_path).unlink()
    if isinstance(fields, dict):
        whole = {"sources": [SourceCoverage("uni", "hpc", [(0, 1 << 40)])], "as_of": time.time()}
        write_note(settings.store_path, CoverageNote(**whole | fields))
    elif fields:
        note_path(settings.store_path).write_bytes(fields)
    for outcome in cli("report", *JANUARY, "--where", "site=uni"), cli("allocations"):
        assert (outcome.status, cause in outcome.err) == (0, True), outcome.err


def test_only_a_period_that_is_still_running_may_lack_its_last_minutes():
    start, end = WEEK
    assert uncovered_in([HPC], (start, end + DAY), end + 600) == []
    assert len(uncovered_in([HPC], (start, end + DAY), end + 1000)) == 1
    assert len(uncovered_in([HPC], (start, end + 1), end + 600)) == 1


def test_the_pace_uses_only_the_covered_days_of_the_sources_that_add_to_it(settings):
    def balance(*sources):
        with store_tables(settings.store_path) as tables:
            note = CoverageNote(sources=list(sources))
            return balances(tables, settings.reports, settings.reports.allocations, T0 + 31 * DAY - 1, note)[0]

    found = balance(POOL, HPC)
    assert (found.used, found.per_day, str(found.runs_out)) == (1680, pytest.approx(240), "2026-02-14")
    assert "grid/pool" in found.uncovered and "uni/hpc" in found.uncovered
    found = balance()
    assert (round(found.per_day), found.pace_days) == (54, 0)
