"""The BigQuery and Gratia sinks' own CPU time and memory. Wall time would be that of their stand-in servers."""

from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.measure import peak_mib, report, require
from benchmarks.table import Figure
from coretally._broker.server import LocalBroker
from coretally._config import load
from tests.support.bigquery import Dataset, running_emulator
from tests.support.deployment import Deployment
from tests.support.gratia import Receiver
from tests.support.samples import record
from tests.support.waiting import wait_for


def _cost(made: Deployment, name: str, held: Callable[[], int], records: int) -> tuple[float, float]:
    """CPU microseconds a record, after a first one that shows the sink has started; and peak MiB."""
    made.configure(kafka={"prefix": name})
    made.publish(record(0))
    sink = psutil.Process(made.start("sink", name).pid)
    try:
        wait_for(held, f"the first record in {name}")
        before = sum(sink.cpu_times()[:2])
        made.publish(*map(record, range(1, records + 1)))
        wait_for(lambda: held() > records, f"all records in {name}", seconds=3600)
        require(f"records in {name}", held(), records + 1)
        return (sum(sink.cpu_times()[:2]) - before) / records * 1e6, peak_mib(sink)
    finally:
        sink.terminate()
        sink.wait()


def figures(folder: Path, records: int) -> Iterator[Figure]:
    with (
        LocalBroker(folder / "broker", load(None).broker) as broker,
        running_emulator(folder) as emulator,
        Receiver() as gratia,
    ):
        made, bigquery = Deployment(broker.address, folder), Dataset(emulator)
        made.configure(sinks={"store": {}, "bigquery": bigquery.section, "gratia": {"url": gratia.url}})
        store = _cost(made, "store", lambda: _stored(made), records)
        for name, held in {"bigquery": bigquery.count, "gratia": lambda: len(gratia.documents)}.items():
            cpu, peak = _cost(made, name, held, records)
            yield Figure(f"CPU microseconds a job: sink {name}", f"{records:,} jobs", cpu, "sink store", store[0])
            yield Figure(f"Peak MiB: sink {name}", f"{records:,} jobs", peak, "sink store", store[1])


def _stored(made: Deployment) -> int:
    return sum(row[0] for row in report(made.settings)) if made.settings.store_path.exists() else 0
