"""Intake and the meters as plain functions, with a table in memory for each partition."""

from coretally.schemas._accounts import Counts
from coretally.schemas._envelope import MESSAGE_LIMIT_BYTES
from coretally.schemas._rules import Rules
from coretally.streams._batch import BATCH
from coretally.streams._metering import Meter
from coretally.streams._routing import route
from coretally.streams._state import MemoryTable
from tests.support.chunks import TOPIC
from tests.support.samples import T0


class Meters:
    def __init__(self, partitions=3, topic=TOPIC, finish=lambda record: record, rules=None, now=T0 + 1000):
        self.tables, self.topic, self.now = [MemoryTable() for _ in range(partitions)], topic, now
        self.meter = Meter(1, rules or Rules(), finish)
        self.records, self.rejects, self.progress, self.offset = [], [], {}, 0

    def feed(self, *messages):
        for message in messages:
            for partition, value in route(self.topic, self.offset, self.now, message, len(self.tables)):
                assert len(value) <= MESSAGE_LIMIT_BYTES
                if out := self.meter.apply(self.tables[partition], BATCH.unpack(value)):
                    self.records += out.records
                    self.rejects += out.rejects
                    self.progress[partition] = out.progress
            self.offset += 1
        return self

    @property
    def counts(self):
        return Counts.total(progress.counts for progress in self.progress.values())

    @property
    def complete(self):
        return [progress.last_complete_poll for progress in self.progress.values()]
