"""Find the time that a total or an allocation reaches and its sources do not cover, and say so."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from fnmatch import fnmatchcase

import duckdb

from coretally._config import Settings
from coretally._config.reports import Allocation
from coretally._reports.days import FOREVER, LAST_SECOND
from coretally._reports.pieces import quoted
from coretally._reports.prices import matches_sql
from coretally._reports.sql import Statement
from coretally._reports.standings import COLUMNS, standings_of
from coretally._reports.totals import Query, ReportTables
from coretally._reports.viewer import CENTRE, Viewer
from coretally._schemas.coverage.sources import SourceCoverage
from coretally._schemas.coverage.spans import Span, gaps
from coretally._sinks.store import database
from coretally._sinks.store.coverage.note import CoverageNote, SeenUntil

RECENT_SECONDS = 900  # polls are always a little behind, so a period that is still running may lack this much
ADVICE = "`coretally coverage` lists the gaps, and says how to fill them"
_SOURCES_NAMED, _GAPS_NAMED = 3, 2
_OF_A_SOURCE = ("reporter", "source")
_OF_RECORDS = ("site", "kind")  # a source's name does not tell these: a pool reports for other sites


@dataclass(frozen=True, slots=True)
class Uncovered:
    """What one source has not covered of a period: the number of gaps, and the first few. None is the beginning."""

    reporter: str
    source: str
    count: int
    gaps: list[tuple[datetime | None, datetime]]


@dataclass(frozen=True, slots=True)
class PeriodCoverage:
    """Whether a total is `whole`. If not, its `warnings` say why in words."""

    whole: bool
    uncovered: list[Uncovered]
    store_as_of: datetime | None
    warnings: list[str]


def checked_note(note: CoverageNote, db: duckdb.DuckDBPyConnection) -> CoverageNote:
    """Return the note if it describes this store, which an older copy may have replaced."""
    if note.holds_for(database.positions(db, note.topic_id)):
        return note
    return CoverageNote(unknown="the store is behind its note of coverage; `coretally up` fills it", trees=note.trees)


def period_coverage(
    tables: ReportTables, query: Query, note: CoverageNote, settings: Settings, now: float
) -> PeriodCoverage:
    """Check a query's period against the sources that could add to its totals."""
    sources = sources_of_query(tables, query, note)
    uncovered = uncovered_in(sources, (query.start, query.end), now)
    warnings = list(store_warnings(note, settings, now))
    if note.unknown and {*query.by, *query.tested} & set(COLUMNS):
        warnings.append("projects may be misplaced, because the schedulers' account trees are noted with the coverage")
    if uncovered:
        warnings.append(f"these totals may be short, because {describe(uncovered, query.zone, query.viewer)}")
    if lost := describe_losses(sources, note, query.viewer):
        warnings.append(f"these totals may be short, because {lost}")
    as_of = _moment(note.as_of) if note.as_of else None
    return PeriodCoverage(not warnings, _seen_by(query.viewer, uncovered), as_of, warnings)


def store_warnings(note: CoverageNote, settings: Settings, now: float) -> Iterator[str]:
    """Say if the store is behind, or if its coverage is not known."""
    if note.unknown:
        yield f"these figures may be short, because coverage is not known: {note.unknown}"
    elif note.as_of is None:
        yield "these figures may be short, because the store has yet to catch up with Kafka"
    elif now - note.as_of > settings.monitoring.stall_after or _last_import(settings) > note.as_of:
        then = _text(_moment(note.as_of), settings.reports.zone)
        yield f"these figures may be short, because the store is behind: it was last up to date at {then}"


def uncovered_in(sources: Sequence[SourceCoverage], period: Span, now: float) -> list[Uncovered]:
    """List what each source lacks of the part of the period that is past."""
    start, end = period
    found = []
    for source in sources:
        missing = gaps(source.spans, (start, min(end, int(now))))
        if end > now and missing and missing[-1][1] == int(now) and missing[-1][0] >= now - RECENT_SECONDS:
            missing.pop()
        if missing:
            first = [(_moment(lo) if lo else None, _moment(hi)) for lo, hi in missing[:_GAPS_NAMED]]
            found.append(Uncovered(source.site, source.source, len(missing), first))
    return found


def describe(uncovered: Sequence[Uncovered], zone: tzinfo, viewer: Viewer = CENTRE) -> str:
    """Name the first few sources, each with its first few gaps. A site is not told of another's sources."""
    parts, own = [], _seen_by(viewer, uncovered)
    for each in own[:_SOURCES_NAMED]:
        spans = [
            f"from {_text(lo, zone)} to {_text(hi, zone)}" if lo else f"before {_text(hi, zone)}"
            for lo, hi in each.gaps
        ]
        if (more := each.count - len(spans)) > 0:
            spans.append(f"in {more:,} more {'gap' if more == 1 else 'gaps'}")
        parts.append(f"{each.reporter}/{each.source} is not covered {', nor '.join(spans)}")
    if len(own) > _SOURCES_NAMED:
        parts.append(f"other sources that are not covered: {len(own) - _SOURCES_NAMED:,}")
    if len(own) < len(uncovered):
        parts.append("another site that reports some of this usage has not covered the period")
    return "; ".join(parts)


def describe_losses(sources: Sequence[SourceCoverage], note: CoverageNote, viewer: Viewer = CENTRE) -> str:
    """Name the first few of the sources that have an open loss. A loss does not say which period it touches."""
    lossy = [source for source in sources if (source.site, source.source) in note.open_losses]
    names = [source.name for source in lossy if viewer.knows_source(source.site, source.source)][:_SOURCES_NAMED]
    if more := len(lossy) - len(names):
        names.append("another source" if more == 1 else f"{more:,} other sources")
    return f"Kafka has lost data of {', '.join(names)}; `coretally losses` at the centre says which" if lossy else ""


def unseen_in(sources: Sequence[SourceCoverage], note: CoverageNote, end: int, now: float) -> list[SeenUntil]:
    """List the sources whose running work has not been seen up to the end of a period, or lately if that is to come."""
    needed = end if end <= now else now - RECENT_SECONDS
    asked = {(source.site, source.source) for source in sources if not source.is_retired}
    return [each for each in note.seen if (each.reporter, each.source) in asked and (each.until or 0) < needed]


def describe_unseen(unseen: Sequence[SeenUntil], zone: tzinfo, viewer: Viewer = CENTRE) -> str:
    """Name the first few sources, and say how far each was seen. A site is not told of another's sources."""
    parts, own = [], [each for each in unseen if viewer.knows_source(each.reporter, each.source)]
    for each in own[:_SOURCES_NAMED]:
        name = f"{each.reporter}/{each.source}"
        if each.until is None:
            parts.append(f"{name} does not list its running work")
        else:
            parts.append(f"the running work of {name} was last seen at {_text(_moment(each.until), zone)}")
    if more := len(unseen) - len(parts):
        parts.append(f"other sources whose running work has not been seen: {more:,}")
    return "; ".join(parts)


def _seen_by(viewer: Viewer, uncovered: Sequence[Uncovered]) -> list[Uncovered]:
    return [each for each in uncovered if viewer.knows_source(each.reporter, each.source)]


def sources_of_allocations(
    tables: ReportTables, allocations: Sequence[Allocation], note: CoverageNote
) -> Iterator[tuple[list[SourceCoverage], list[SourceCoverage]]]:
    """Yield for each allocation the sources that could add to it, and those that ever have."""
    statement = Statement(tables.db)
    labels = {label for allocation in allocations for label in allocation.conditions}
    standings = standings_of(statement, tables.history, tables.labels_sql, labels, (0, FOREVER))
    tests = ["true", *(matches_sql(statement, allocation) for allocation in allocations)]
    tested = quoted(sorted({*_OF_A_SOURCE, *labels}))
    rows = f"(SELECT DISTINCT {tested} FROM {standings.joined_sql(tables.labels_sql)})"
    stored, *matching = _with_records(statement, rows, tests)
    sources = _all_sources(note, stored)
    for allocation, counted in zip(allocations, matching, strict=True):
        adding = [source for source in sources if (source.site, source.source) in counted]
        yield [source for source in sources if source in adding or _is_named_by(allocation, source)], adding


def _all_sources(note: CoverageNote, stored: set[tuple[str, str]]) -> list[SourceCoverage]:
    """List the note's sources, and as covering nothing any other that the store has records of."""
    unnoted = set() if note.unknown else stored - {(source.site, source.source) for source in note.sources}
    return [*note.sources, *(SourceCoverage(*name) for name in sorted(unnoted))]


def _is_named_by(allocation: Allocation, source: SourceCoverage) -> bool:
    values = {"reporter": source.site, "site": source.site, "source": source.source}
    tests = ((value, allocation.conditions.get(label, ["*"])) for label, value in values.items())
    return all(any(fnmatchcase(value, pattern) for pattern in patterns) for value, patterns in tests)


def sources_of_query(tables: ReportTables, query: Query, note: CoverageNote) -> list[SourceCoverage]:
    """Leave out the sources that the filters rule out. A filter on users or projects rules out none."""
    statement = Statement(tables.db)
    deciding = query.only((*_OF_A_SOURCE, *_OF_RECORDS)).chosen_sql(statement)
    stored, matching = _with_records(statement, tables.labels_sql, ["true", deciding])
    if not (sources := _all_sources(note, stored)):
        return []
    sites, names = (statement.value([getattr(source, name) for source in sources]) for name in ("site", "source"))
    known = f"(SELECT *, reporter AS site FROM (SELECT unnest({sites}) AS reporter, unnest({names}) AS source))"
    by_name = replace(query.only((*_OF_A_SOURCE, "site")), viewer=CENTRE).chosen_sql(statement)
    found = statement.run(f"SELECT reporter, source FROM {known} WHERE {by_name}").fetchall()
    named = {name for name in found if query.viewer.knows_source(*name)}
    if "kind" in query.tested:  # a source's records are all of one kind
        named -= stored
    chosen = named | matching
    return [source for source in sources if (source.site, source.source) in chosen]


def _with_records(statement: Statement, rows: str, conditions: Sequence[str]) -> list[set[tuple[str, str]]]:
    """Find for each condition the sources that have ever had such a record."""
    tests = ", ".join(f"bool_or({condition})" for condition in conditions)
    found = statement.run(f"SELECT reporter, source, [{tests}] FROM {rows} GROUP BY 1, 2").fetchall()
    return [{(site, source) for site, source, met in found if met[place]} for place in range(len(conditions))]


def _last_import(settings: Settings) -> float:
    """Return when this machine last made an import, or 0."""
    with contextlib.suppress(OSError):
        return (settings.state_dir / "receipts").stat().st_mtime
    return 0


def _moment(epoch: float) -> datetime:
    return datetime.fromtimestamp(min(int(epoch), LAST_SECOND), UTC)


def _text(moment: datetime, zone: tzinfo) -> str:
    return moment.astimezone(zone).isoformat().replace("+00:00", "Z")
