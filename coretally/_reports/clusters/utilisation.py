"""Set what the clusters' runs held against their capacity, for the time of which both are known."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from coretally._config import Settings
from coretally._reports import coverage, totals
from coretally._reports.clusters.allocated import Part, allocated_in
from coretally._reports.clusters.capacity import Timeline, levels_of, steps_in_settings
from coretally._reports.days import day_of, start_of
from coretally._reports.periods import PERIODS, days_of, name_of
from coretally._reports.sql import Statement
from coretally._reports.totals import Query, ReportTables
from coretally._reports.viewer import CENTRE
from coretally._runtime.errors import SetupError
from coretally._schemas.coverage.capacity import Step
from coretally._schemas.coverage.sources import SourceCoverage
from coretally._schemas.coverage.spans import END_OF_TIME, Span, gaps, intersection, seconds_in, union
from coretally._schemas.quantities import CORE, GPU, Quantity
from coretally._schemas.raw.slurm import source_of
from coretally._sinks.store.coverage.note import CoverageNote

LABELS = ("site", "reporter", "cluster", "source")  # a cluster is a source, at the site that reports it
AMOUNTS = ("capacity", "allocated", "down", "idle", "idle_or_down", "excess")
RATIOS = {CORE: "core_utilisation", GPU: "gpu_utilisation"}
MEASURED = "share_measured"
FIGURES = [*(name for q, ratio in RATIOS.items() for name in (ratio, *(f"{a}_{q.unit}" for a in AMOUNTS))), MEASURED]
_NAMED = 3
_ROUNDING_HOURS = 1e-6


@dataclass(frozen=True, slots=True)
class Utilisation:
    """Rows that have the query's groups and the FIGURES. `notes` say what they leave out, or what cannot be right."""

    rows: list[dict[str, Any]]
    notes: list[str]


class _Cluster(NamedTuple):
    """One source in the past part of a period. Its `timelines` are by resource, and by whether down time is known."""

    source: SourceCoverage
    period: Span
    timelines: dict[tuple[Quantity, bool], Timeline]
    counted: list[Span]  # the time of which all its runs are known

    @property
    def known(self) -> list[Span]:
        return union(*(timeline.spans for timeline in self.timelines.values()))


def require_whole_clusters(query: Query) -> None:
    """Raise SetupError if the query groups or selects by anything that has no capacity of its own."""
    allowed = (*LABELS, *PERIODS)
    if others := [name for name in (*query.by, *sorted(query.tested)) if name not in allowed]:
        raise SetupError(
            f"capacity belongs to whole clusters, so utilisation cannot be given by {others[0]}; "
            f"group and filter by {', '.join(allowed)}"
        )


def utilisation(tables: ReportTables, query: Query, note: CoverageNote, settings: Settings, now: float) -> Utilisation:
    """Work out the utilisation of the clusters that the query selects, of those whose reporter its viewer sees."""
    require_whole_clusters(query)
    query = replace(query, by=[*dict.fromkeys(query.by)])
    clusters = list(_clusters(tables, query, note, settings, int(now)))
    measured = [cluster for cluster in clusters if cluster.timelines]
    parts = [
        Part(each.source.site, each.source.source, resource, intersection(timeline.spans, each.counted))
        for each in measured
        for (resource, _), timeline in each.timelines.items()
    ]
    allocated = allocated_in(tables, query, parts)
    sums: defaultdict[tuple[str, ...], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    numbered, overfull = enumerate(parts), set[str]()
    periods = _periods(query, [cluster.period for cluster in measured])
    kinds = [name for name in query.by if name in PERIODS]
    places = [[*LABELS, *kinds].index(name) for name in query.by]
    for cluster in measured:
        labels = (cluster.source.site,) * 2 + (cluster.source.source,) * 2
        own = {
            names: sums[tuple(map((labels + names).__getitem__, places))]
            for names, _ in _by_period([cluster.period], periods)
        }
        for name, spans in (("past", [cluster.period]), ("measured", intersection(cluster.known, cluster.counted))):
            for names, within in _by_period(spans, periods):
                own[names][name] += seconds_in(within)
        for (resource, knows_down), timeline in cluster.timelines.items():
            place, part = next(numbered)
            fields = [f"{name}_{resource.unit}" for name in AMOUNTS]
            for names, within in _by_period(part.spans, periods):
                held = allocated.hours[place, names]
                if _share_out(own[names], fields, timeline.seconds(within), held, knows_down=knows_down):
                    overfull.add(cluster.source.name)
    rows = [dict(zip(query.by, group, strict=True)) | _figures(sums[group]) for group in sorted(sums)]
    notes = [*coverage.store_warnings(note, settings, now)] if clusters else []
    notes += _left_out(clusters, query, note, now)
    notes += _doubts(tables, query, measured, sorted(overfull), allocated.without_gpus)
    return Utilisation(rows, notes)


def _clusters(
    tables: ReportTables, query: Query, note: CoverageNote, settings: Settings, now: int
) -> Iterator[_Cluster]:
    reported = {(each.reporter, each.source): each.steps for each in note.capacity}
    configured, covered = steps_in_settings(settings.reports), {(each.site, each.source): each for each in note.sources}
    seen = {(each.reporter, each.source): each.until for each in note.seen}
    names = [name for name in sorted({*reported, *configured, *covered}) if query.viewer.sees_reporter(name[0])]
    for name in _selected(tables, query, names):
        steps: tuple[list[Step], list[Step]] = reported.get(name, []), configured.get(name, [])
        start = query.start or min((each[0].start for each in steps if each), default=0)
        period, timelines = (start, min(query.end, now)), {}
        for resource in RATIOS:
            levels = levels_of(*steps, resource, period)
            for knows_down in (True, False):
                if alike := [level for level in levels if (level[3] is not None) == knows_down]:
                    timelines[resource, knows_down] = Timeline(alike)
        source = covered.get(name, SourceCoverage(*name))
        until = now if source.is_retired else seen.get(name) or now
        yield _Cluster(source, period, timelines, intersection(source.spans, [(0, until)]))


def _selected(tables: ReportTables, query: Query, names: list[tuple[str, str]]) -> list[tuple[str, str]]:
    if not (query.tested and names):
        return names
    if "cluster" in query.filters:
        query = replace(query, filters={**query.filters, "cluster": list(map(source_of, query.filters["cluster"]))})
    statement = Statement(tables.db)
    sites, sources = (statement.value(list(column)) for column in zip(*names, strict=True))
    return statement.run(f"""
        SELECT reporter, source FROM (
            SELECT *, reporter AS site, source AS cluster
            FROM (SELECT unnest({sites}) AS reporter, unnest({sources}) AS source)
        ) WHERE {replace(query, viewer=CENTRE).chosen_sql(statement)} ORDER BY ALL
    """).fetchall()


_Names = tuple[str, ...]  # of a time, by each kind of period among the groups


def _periods(query: Query, spans: Sequence[Span]) -> dict[_Names, Span]:
    """Cut the time from the first of the spans to the last wherever one of the query's periods ends."""
    kinds, found = [name for name in query.by if name in PERIODS], {}
    start, end = min((span[0] for span in spans), default=0), max((span[1] for span in spans), default=0)
    while start < end:
        names = tuple(name_of(kind, day_of(start, query.zone)) for kind in kinds)
        following = min(
            (start_of(days_of(*name)[1], query.zone) for name in zip(kinds, names, strict=True)), default=end
        )
        found[names], start = (start, following), following
    return found


def _by_period(spans: Sequence[Span], periods: dict[_Names, Span]) -> Iterator[tuple[_Names, list[Span]]]:
    """Yield each period that the spans, which are in order, have time in, with that time."""
    first = 0
    for names, (start, end) in periods.items():
        while first < len(spans) and spans[first][1] <= start:
            first += 1
        if first < len(spans) and spans[first][0] <= start and spans[first][1] >= end:
            yield names, [(start, end)]
            continue
        last = first
        while last < len(spans) and spans[last][0] < end:
            last += 1
        if last > first:
            yield names, [(max(lo, start), min(hi, end)) for lo, hi in spans[first:last]]


def _share_out(
    sums: defaultdict[str, float], fields: list[str], seconds: tuple[float, float], held: float, *, knows_down: bool
) -> bool:
    """Add some capacity and down time to the `fields`, which are as AMOUNTS. True if the hours `held` exceed it."""
    capacity, allocated, down, idle, idle_or_down, excess = fields
    rest = (seconds[0] - seconds[1]) / 3600 - held
    sums[capacity] += seconds[0] / 3600
    sums[allocated] += held
    if knows_down:
        sums[down] += seconds[1] / 3600
    sums[idle if knows_down else idle_or_down] += rest if rest > _ROUNDING_HOURS else 0
    sums[excess] += -rest if rest < -_ROUNDING_HOURS else 0
    return rest < -_ROUNDING_HOURS


def _figures(sums: defaultdict[str, float]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {name: sums.get(name) for name in FIGURES}
    for resource, ratio in RATIOS.items():
        if f"capacity_{resource.unit}" in sums:
            figures[f"idle_or_down_{resource.unit}"] = sums[f"idle_or_down_{resource.unit}"]
        if capacity := sums[f"capacity_{resource.unit}"]:
            figures[ratio] = sums[f"allocated_{resource.unit}"] / capacity
    return figures | {MEASURED: sums["measured"] / sums["past"]}


def _left_out(clusters: Sequence[_Cluster], query: Query, note: CoverageNote, now: float) -> Iterator[str]:
    """Say which clusters and times have no figures, and which lack their running work."""
    if query.start >= now:
        yield from ["the period has not begun"] if clusters else []
        return
    unknown = [each for each in clusters if not each.timelines and intersection(each.source.read, [each.period])]
    if unknown:
        yield (
            f"left out, because no capacity is known in this period: {_named([each.source.name for each in unknown])}. "
            "Slurm's producer reports it, and reports.capacity in the settings gives it for any source"
        )
    measured = [each for each in clusters if each.timelines]
    if not (unknown or measured) and clusters:
        yield "no cluster's capacity is known in this period; reports.capacity in the settings can give it"
    partly, uncovered = [], []
    for each in measured:
        period, name = (each.period[0], query.end), (each.source.site, each.source.source)
        partly += [each.source.name] if coverage.uncovered_in([SourceCoverage(*name, each.known)], period, now) else []
        read = each.source.spans[-1][1] if each.source.spans else 0  # capacity may have been seen since the last poll
        lately = [(read, END_OF_TIME)] if query.end > now and read >= now - coverage.RECENT_SECONDS else []
        excused = union(each.source.spans, gaps(each.known), lately)
        uncovered += coverage.uncovered_in([SourceCoverage(*name, excused)], period, now)
    if partly:
        yield f"time is left out for which capacity is not known, of {_named(partly)}"
    if uncovered and not note.unknown:
        yield f"time is left out, because {coverage.describe(uncovered, query.zone, query.viewer)}"
        yield coverage.ADVICE
    if lost := coverage.describe_losses([each.source for each in measured], note, query.viewer):
        yield f"utilisation may be too low, because {lost}"
    if unseen := coverage.unseen_in([each.source for each in measured], note, query.end, now):
        yield f"running work may be missing, because {coverage.describe_unseen(unseen, query.zone, query.viewer)}"


def _doubts(
    tables: ReportTables, query: Query, measured: Sequence[_Cluster], overfull: list[str], without_gpus: float
) -> Iterator[str]:
    """Say why the hours that were allocated may be too few or too many."""
    if not measured:
        return
    if tables.accrued and tables.accrued.unknown:
        yield f"utilisation may be too low, because running work is not known: {tables.accrued.unknown}"
    if without_gpus:
        yield f"GPU utilisation may be too low: jobs of {without_gpus:,.2f} core-hours have an unknown number of GPUs"
    named = {"reporter": [each.source.site for each in measured], "source": [each.source.source for each in measured]}
    if runs := totals.unmetered(tables, replace(query, filters=named, conditions=())):
        yield f"runs of unknown size or length, which add no core-hours: {runs:,}"
    if hours := _hours_billed_elsewhere(tables, query, measured):
        yield f"core-hours that are billed elsewhere, and so are not counted as allocated: {hours:,.2f}"
    if overfull:
        yield (
            f"allocated and down time add up to more than 100% of the capacity of {_named(overfull)}. The capacity may "
            "be set too low, or jobs shared cores, were suspended, or have records that cannot be true"
        )


def _hours_billed_elsewhere(tables: ReportTables, query: Query, measured: Sequence[_Cluster]) -> float:
    if not tables.elsewhere:
        return 0
    statement, names = Statement(tables.db), {(each.source.site, each.source.source) for each in measured}
    runs = totals.selected_sql(statement, tables, query.only(()), tables.elsewhere)
    found = statement.run(f"SELECT reporter, source, fsum(core_seconds * share) / 3600 FROM {runs} GROUP BY ALL")
    return float(sum(hours or 0 for reporter, source, hours in found.fetchall() if (reporter, source) in names))


def _named(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
