"""The one table of `make bench`: each figure beside its baseline from the same run."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    measure: str
    size: str
    ours: float
    baseline: str
    theirs: float | None  # None if the baseline is not on this machine
    target: str = ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def render(figures: Iterable[Figure]) -> str:
    """A measure's sizes stay together."""
    figures = list(figures)
    measures = [figure.measure for figure in figures]
    rows = [("Measure", "Size", "coretally", "Baseline", "Ratio", "The baseline is", "Target")]
    for f in sorted(figures, key=lambda figure: measures.index(figure.measure)):
        theirs, ratio = (_number(f.theirs), _number(f.ours / f.theirs)) if f.theirs else ("not run", "")
        rows.append((f.measure, f.size, _number(f.ours), theirs, ratio, f.baseline, f.target))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    form = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<>>>><<", widths, strict=True))
    return "\n".join(form.format(*row).rstrip() for row in rows)
