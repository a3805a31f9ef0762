"""Workflows for people: a row each, or one in full."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from coretally._cli.output import Format, Printer, printable
from coretally.schemas._lifecycle import Event, Workflow

_TIME = "%Y-%m-%dT%H:%M:%SZ"
_UNMETERED = "unmetered"


class WorkflowPrinter:
    def __init__(self, form: Format) -> None:
        shown = {"workflow_id": "", "name": "", "user": "", "status": "", "progress": ".0%", "tasks": ""}
        shown |= {"span": "", "core_hours": "", "gpu_hours": "", "lost": ""}
        self._form, self._printer = form, Printer(form, Workflow.__struct_fields__, shown, widest=80)

    def print(self, workflows: Sequence[Workflow]) -> None:
        self._printer.print(list(map(_row, workflows)) if self._form is Format.TABLE else workflows)


def print_events(events: Sequence[Event], form: Format) -> None:
    shown = {"kind": "", "job_id": "", "name": "", "state": "", "native_state": "", "time": _TIME}
    Printer(form, Event.__struct_fields__, shown, widest=70).print(events)


def print_in_full(workflow: Workflow) -> None:
    for label, text in _lines(workflow):
        print(f"{label:<12}{printable(text)}")


def _row(workflow: Workflow) -> dict[str, object]:
    lost = _lost(workflow.lost_core_seconds, workflow.core_seconds)
    return {
        "workflow_id": workflow.workflow_id,
        "name": workflow.name and (workflow.name if len(workflow.name) <= 30 else workflow.name[:29] + "…"),
        "user": workflow.user,
        "status": _status(workflow),
        "progress": workflow.progress,
        "tasks": _counts(workflow),
        "span": _duration(workflow.span_seconds),
        "core_hours": _hours(workflow.core_seconds, workflow),
        "gpu_hours": _hours(workflow.gpu_seconds, workflow) if workflow.gpu_seconds is not None else None,
        "lost": lost or _lost(workflow.lost_gpu_seconds, workflow.gpu_seconds),
    }


def _lines(workflow: Workflow) -> Iterator[tuple[str, str]]:
    yield "workflow", workflow.workflow_id
    yield "name", workflow.name or "-"
    yield "user", workflow.user or "-"
    yield "status", _status(workflow)
    yield "progress", f"{workflow.progress:.0%}"
    yield "tasks", _counts(workflow)
    if workflow.unmetered:
        yield _UNMETERED, f"{workflow.unmetered:,} of them, whose cost is unknown and is not in the figures below"
    yield "submitted", _time(workflow.submit_time)
    yield ("ended", _time(workflow.end_time)) if workflow.ended else ("as of", _time(workflow.as_of))
    yield "span", _duration(workflow.span_seconds)
    yield "run time", _duration(workflow.run_seconds)
    yield "queue wait", _duration(workflow.queue_seconds)
    for label, total, lost in (
        ("core-hours", workflow.core_seconds, workflow.lost_core_seconds),
        ("GPU-hours", workflow.gpu_seconds, workflow.lost_gpu_seconds),
    ):
        yield label, _hours(total, workflow) + f", {_lost(lost, total)} lost to failed attempts" * bool(lost)
    for place, change in enumerate(workflow.history):
        yield "" if place else "history", f"{_time(change.time)}  {change.status}"
    if workflow.history_resolution_seconds > 1:
        yield "", f"(to within {_duration(workflow.history_resolution_seconds)})"


def _status(workflow: Workflow) -> str:
    return workflow.status + ", not ended" * (workflow.status in ("error", "aborted", "done") and not workflow.ended)


def _counts(workflow: Workflow) -> str:
    counts = [*workflow.counts.items(), ("retried", workflow.retried)]
    return ", ".join(f"{count:,} {state}" for state, count in counts if count) or "none"


def _hours(seconds: float | None, workflow: Workflow) -> str:
    if seconds is None:
        return _UNMETERED if workflow.unmetered else "-"
    hours = seconds / 3600
    return (f"{hours:,.2f}" if hours >= 0.1 or not hours else f"{hours:.4f}") + "+" * bool(workflow.unmetered)


def _lost(lost: float | None, total: float | None) -> str | None:
    return f"{lost / total:.0%}" if lost is not None and total else None


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60:,}:{minutes % 60:02}:{rest:02}"


def _time(moment: datetime | None) -> str:
    return format(moment, _TIME) if moment else "-"
