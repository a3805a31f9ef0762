"""The meters with a dictionary for a table: what `coretally meter` runs."""

from coretally.schemas._accounts import Counts
from coretally.schemas._raw import Body, source_of
from coretally.schemas._usage import UsageRecord
from coretally.streams._batch import Batch
from coretally.streams._metering import Metered, apply
from coretally.streams._slurm.parse import parse


class OfflineMeter:
    """A record's `origin` names the file in place of a topic, and the chunk's number in place of an offset."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._table: dict[bytes, bytes] = {}
        self._chunks = 0
        self.counts = Counts()

    def meter(self, body: Body) -> Metered[UsageRecord]:
        parsed = parse(body, self._site, ledger=False)
        batch = Batch(
            reporter=self._site,
            source=source_of(body.cluster),
            topic=body.file or "",
            topic_id="",
            offset=self._chunks,
            file=body.file,
            runs=parsed.observations,
            unreadable=parsed.unreadable,
            steps=parsed.steps,
            non_final=parsed.non_final,
        )
        self._chunks += 1
        metered = apply(self._table, batch, 1, lambda record: record)
        assert metered is not None  # each offset is new
        self.counts = metered.progress.counts
        return metered
