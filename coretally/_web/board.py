"""All workflows as they stand, with what runs carried forward to its source's last complete poll."""

import heapq
from collections.abc import Collection
from datetime import UTC, datetime

from coretally._kafka.accounts import Accounts
from coretally._kafka.cluster import Cluster
from coretally._kafka.workflows import Board
from coretally._web.chores import Outcome
from coretally.schemas._lifecycle import Workflow
from coretally.streams._workflows.summary import carried_to

_LONG_AGO = datetime.fromtimestamp(0, UTC)


class Workflows:
    """One thread refreshes it, and puts a new dictionary in place of the one that others may be reading."""

    def __init__(self, cluster: Cluster) -> None:
        self._names, self._board, self._accounts = cluster.topics, Board(cluster), Accounts(cluster)
        self._all: dict[str, Workflow] = {}
        self._polled: dict[tuple[str, str], datetime] = {}

    def refresh(self) -> Outcome:
        polled = {
            self._names.site_and_source(account.topic): datetime.fromtimestamp(account.last_complete_poll or 0, UTC)
            for account in self._accounts.read()
        }
        changed, ids = set(self._board.refresh()), self._board.matching(None)
        if differs := bool(changed) or len(ids) != len(self._all):
            self._all = {
                key: self._board[key] if key in changed or key not in self._all else self._all[key] for key in ids
            }
        moved, self._polled = {source for source, time in polled.items() if self._polled.get(source) != time}, polled
        accrues = moved and any(not w.ended and (w.reporter, w.source) in moved for w in self._all.values())
        return Outcome.CHANGED if differs or accrues else Outcome.SAME

    def one(self, workflow_id: str, viewer: str | None) -> Workflow | None:
        found = self._all.get(workflow_id)
        return self._carried(found) if found and viewer in (None, found.reporter) else None

    def page(
        self, viewer: str | None, words: Collection[str], ended: bool | None, limit: int, offset: int
    ) -> tuple[list[Workflow], int]:
        """Those under way first, and then the latest. Also how many match."""
        found = [w for w in self._all.values() if viewer in (None, w.reporter) and ended in (None, w.ended)]
        for word in map(str.casefold, words):
            found = [w for w in found if word in f"{w.workflow_id} {w.name or ''} {w.user or ''}".casefold()]
        first = heapq.nlargest(
            offset + limit,
            reversed(found),
            lambda w: (not w.ended, w.end_time or w.submit_time or _LONG_AGO, w.workflow_id),
        )
        return [self._carried(workflow) for workflow in first[offset:]], len(found)

    def _carried(self, workflow: Workflow) -> Workflow:
        return carried_to(workflow, self._polled.get((workflow.reporter, workflow.source), _LONG_AGO))
