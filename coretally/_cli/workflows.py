"""`workflows`: show them, watch them, or wait for one to end."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from coretally._cli.common import ConfigOption, connected, start, until_interrupted
from coretally._cli.output import Format, FormatOption, printable, say
from coretally._cli.workflow_output import WorkflowPrinter, print_events, print_in_full
from coretally._config.values import duration
from coretally._errors import SetupError, TransientError
from coretally.schemas._lifecycle import Event, Workflow
from coretally.streams._workflows.summary import carried_to

if TYPE_CHECKING:
    from coretally._kafka.cluster import Cluster

EXIT_STATUS = {"done": 0, "error": 4, "aborted": 5}
_ENDED_SHOWN = 20
_LOOK_SECONDS = 1
_STALE = timedelta(minutes=10)
_LONG_AGO = datetime.fromtimestamp(0, UTC)


def _duration(text: str) -> float:
    try:
        return float(duration(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def workflows(
    given: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A workflow's id, or its end after a colon, such as run-7.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep printing each change until Ctrl-C.")] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return when it has ended: with 0 if done, 4 on error, 5 if aborted.")
    ] = False,
    settle: Annotated[
        float,
        typer.Option(parser=_duration, metavar="TIME", help="For --wait: how long after its end no task may be added."),
    ] = "3m",  # type: ignore[assignment]
    tasks: Annotated[bool, typer.Option("--tasks", help="List its tasks, each in its latest state.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help=f"List all that have ended, and not only the last {_ENDED_SHOWN}.")
    ] = False,
    form: FormatOption = Format.TABLE,
    config: ConfigOption = None,
) -> None:
    """Show workflows, with their status, progress and cost."""
    if (wait or tasks) and given is None:
        raise SetupError(f"--{'wait' if wait else 'tasks'} needs a workflow's ID")
    if watch and (wait or tasks):
        raise SetupError("--watch does not go with --wait or --tasks")
    with until_interrupted(watch), connected(start(config, "workflows"), briefly=not (watch or wait)) as cluster:
        view = View(cluster, given)
        if watch:
            view.watch(form, everything)
        elif given is None:
            WorkflowPrinter(form).print(listed := view.listing(everything))
            if not listed:
                say(f"there is no workflow yet; {view.backlog() or 'a TES task joins one only if a rule matches it'}")
        else:
            workflow = view.wait(settle) if wait else view.one()
            if workflow is None:
                advice = view.backlog() or "`coretally workflows --all` lists them"
                raise SetupError(f"there is no workflow {printable(given)}; {advice}")
            if tasks:
                print_events(view.tasks(workflow), form)
            elif form is Format.TABLE:
                print_in_full(workflow)
            else:
                WorkflowPrinter(form).print([workflow])
            raise typer.Exit(EXIT_STATUS[workflow.status] if wait else 0)


class View:
    """What runs is carried forward to its source's last complete poll, and never by this machine's clock."""

    def __init__(self, cluster: "Cluster", given: str | None) -> None:
        from coretally._kafka.workflows import Board

        self._cluster, self._given, self._board = cluster, given, Board(cluster)
        self._polled: dict[str, datetime] = {}
        self._unmetered, self._said = 0, set[str]()
        self._refresh(polls=True)

    def backlog(self) -> str | None:
        return "some data has not been metered yet, which takes a running `coretally up`" if self._unmetered else None

    def listing(self, everything: bool) -> list[Workflow]:
        found = self._current(self._board.matching(self._given))
        ended = sorted((w for w in found if w.ended), key=lambda w: (w.end_time or _LONG_AGO, w.workflow_id))
        if len(ended) > _ENDED_SHOWN and not everything:
            say(f"{len(ended) - _ENDED_SHOWN:,} that ended earlier are left out; --all lists them")
            del ended[:-_ENDED_SHOWN]
        return ended + sorted(
            (w for w in found if not w.ended), key=lambda w: (w.submit_time or _LONG_AGO, w.workflow_id)
        )

    def one(self) -> Workflow | None:
        if len(ids := self._board.matching(self._given)) > 1:
            raise SetupError(f"several workflows end in that; give one of: {printable(', '.join(sorted(ids)[:10]))}")
        return self._current(ids)[0] if ids else None

    def tasks(self, workflow: Workflow) -> list[Event]:
        from coretally._kafka.workflows import events_of

        latest: dict[str, Event] = {}
        for event in events_of(self._cluster, workflow.workflow_id):
            known = latest.get(event.id)
            if event.kind != "workflow" and (not known or _age(event) > _age(known)):
                latest[event.id] = event
        return sorted(latest.values(), key=lambda event: (event.time or _LONG_AGO, event.id))

    def watch(self, form: Format, everything: bool) -> None:
        printer = WorkflowPrinter(form, watching=True)
        printer.print(listed := self.listing(everything))
        if not listed:
            say("nothing to show yet; watching")
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._patiently():
                if changed := self._refresh():
                    printer.print(self._current(sorted(set(changed) & set(self._board.matching(self._given)))))

    def wait(self, settle: float) -> Workflow:
        """An engine submits tasks as they become ready, so "all have ended" may be only a pause."""
        from coretally._kafka.workflows import Backlog

        backlog = None
        while True:
            with self._patiently():
                drained = backlog is not None and backlog.is_done()
                changed, workflow = self._refresh(polls=True), self.one()
                if workflow is None or (reason := self._holdup(workflow, settle)):
                    self._say_once(f"waiting: {reason if workflow else 'it has not been seen yet'}")
                    backlog = None
                elif backlog is None or workflow.workflow_id in changed:
                    backlog = Backlog(self._cluster)
                elif drained:
                    return workflow
            time.sleep(_LOOK_SECONDS / (4 if backlog else 1))

    @contextlib.contextmanager
    def _patiently(self) -> Iterator[None]:
        from confluent_kafka import KafkaException

        try:
            yield
        except (TransientError, KafkaException):
            self._say_once(f"Kafka at {self._cluster.address} gives no answer; still trying")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)

    def _holdup(self, workflow: Workflow, settle: float) -> str:
        if not workflow.ended:
            return f"it has not ended; its status is {workflow.status}"
        quiet = (workflow.end_time or _LONG_AGO) + timedelta(seconds=min(settle, 1e9))
        if workflow.may_reopen and settle and self._polled.get(self._topic(workflow), _LONG_AGO) < quiet:
            return (
                f"all its tasks have ended, unless {workflow.source} shows another by {quiet:%Y-%m-%dT%H:%M:%SZ}. That "
                "takes a complete poll from then on; if the source is not polled or keeps failing, give --settle 0"
            )
        return ""

    def _refresh(self, *, polls: bool = False) -> list[str]:
        from coretally._kafka.ledger import source_accounts

        if (changed := self._board.refresh()) or polls:
            accounts = source_accounts(self._cluster)
            self._unmetered = sum(account.waiting for account in accounts)
            self._polled = {a.topic: datetime.fromtimestamp(a.last_complete_poll or 0, UTC) for a in accounts}
        return changed

    def _current(self, ids: Iterable[str]) -> list[Workflow]:
        found = [carried_to(w, self._polled.get(self._topic(w), _LONG_AGO)) for w in map(self._board.__getitem__, ids)]
        for workflow in found:
            polled = self._polled.get(self._topic(workflow), _LONG_AGO)
            if not workflow.ended and datetime.now(UTC) - polled > _STALE:
                since = f" since {polled:%Y-%m-%dT%H:%M:%SZ}" * (polled > _LONG_AGO)
                self._say_once(
                    f"{workflow.source} has had no complete poll{since}, so its workflows may be out of date"
                )
        return found

    def _topic(self, workflow: Workflow) -> str:
        return self._cluster.topics.raw(workflow.reporter, workflow.source)


def _age(event: Event) -> tuple[int, int]:
    return event.generation, event.sequence
