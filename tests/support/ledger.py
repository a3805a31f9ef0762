"""A pipeline that is given files of jobs, and is asked about itself through the command line."""

import itertools

from tests.support.books import Books
from tests.support.samples import job, sacct

JOBS_IN_A_FILE = 50


class Ledger(Books):
    def __init__(self, deployment, cli, *sinks):
        super().__init__(deployment, cli, *sinks)
        self._files = itertools.count()
        self.raw = deployment.topics.raw("uni", "hpc")

    def new_file(self):
        first = (number := next(self._files)) * JOBS_IN_A_FILE + 1
        path = self.deployment.folder / f"file{number}.txt"
        path.write_text(sacct(*map(job, range(first, first + JOBS_IN_A_FILE))))
        return path

    def import_files(self, count):
        """Each is one raw message."""
        for _ in range(count):
            self.run("import", "sacct", self.new_file())

    def import_and_meter(self, count):
        """Each file's records are one transaction."""
        for _ in range(count):
            before = len(self.deployment.usage())
            self.import_files(1)
            self.wait(lambda before=before: len(self.deployment.usage()) == before + JOBS_IN_A_FILE, "its records")

    def wait_for_the_store(self, versions):
        self.wait(lambda: self.deployment.stored_count() == versions, f"{versions} versions in the store")

    def stop(self):
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.wait()
        self.processes.clear()

    def billed(self):
        return sorted(int(row["job_id"]) for row in self.current())

    def verdict(self):
        """The exit status of `status --check`, and what it prints."""
        outcome = self.cli("status", "--check")
        return outcome.status, outcome.out

    def report_warns_of_a_loss(self, source):
        said = self.run("report", "--where", f"source={source}").err
        return f"these totals may be short, because Kafka has lost data of uni/{source}" in said

    def replay_and_promote(self):
        self.run("replay")
        self.run("replay", "promote")
