"""Runs the tasks that are posted to a TesServer, as local processes with no container."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.tes_profiles import Attempt, Step


class Ran(NamedTuple):
    id: str
    name: str | None
    cores: int | None
    start: float
    end: float
    state: str


class Runner:
    """Each task gets a folder in place of its container's root.

    The paths that a task declares are moved there wherever its commands and inline inputs name them, except for those
    inside one of `mounts`. `environment` stands in for the image. The only URLs are `file://` ones.
    """

    def __init__(self, lock):
        self.ran, self.mounts, self.environment, self.errors = [], [], {"PATH": os.defpath}, []
        self._lock, self._threads, self._processes = lock, {}, {}

    def submit(self, task):
        thread = threading.Thread(target=self._run, args=[task], daemon=True)
        self._threads[thread] = task
        thread.start()

    def cancel(self, task):
        """The state changes at once, and the end time follows when the process is gone."""
        with self._lock:
            if task.state in ("QUEUED", "INITIALIZING", "RUNNING", "PAUSED"):
                task.state = "CANCELED"
            if process := self._processes.get(task.id):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def stop(self):
        for thread, task in self._threads.copy().items():
            self.cancel(task)
            thread.join()

    def _run(self, task):
        with self._lock:
            if task.state == "CANCELED":
                return
            task.state, attempt = "INITIALIZING", Attempt(time.time())
            task.attempts.append(attempt)
        state = "SYSTEM_ERROR"
        try:
            with tempfile.TemporaryDirectory(prefix="coretally-tes-", ignore_cleanup_errors=True) as root:
                state = self._work(task, attempt, root)
        except OSError:  # a missing program, input or output
            pass
        except Exception as error:
            self.errors.append(error)
        with self._lock:
            attempt.end, task.state = time.time(), "CANCELED" if task.state == "CANCELED" else state
            name, cores = task.document.get("name"), (task.document.get("resources") or {}).get("cpu_cores")
            self.ran.append(Ran(task.id, name, cores, attempt.start, attempt.end, task.state))

    def _work(self, task, attempt, root):
        inputs, outputs, executors, volumes = (
            task.document.get(key) or [] for key in ("inputs", "outputs", "executors", "volumes")
        )
        folders = [*volumes, *(each["workdir"] for each in executors if each.get("workdir"))]
        files = [each["path"] for each in (*inputs, *outputs)]
        for folder in (*folders, *(Path(file).parent for file in files)):
            Path(f"{root}/{folder}").mkdir(parents=True, exist_ok=True)
        declared, mounts = (
            "|".join(re.escape(str(p)) for p in paths) or "(?!)" for paths in (folders + files, self.mounts)
        )
        start_of_path = re.compile(rf"(?<![\w./-])(?!{mounts})(?=(?:{declared})(?![\w.-]))")

        def moved(text):
            return start_of_path.sub(lambda _: root, text)

        for each in inputs:
            if each.get("content"):
                Path(f"{root}/{each['path']}").write_text(moved(each["content"]))
            else:
                shutil.copy(each["url"].removeprefix("file://"), f"{root}/{each['path']}")
        for executor in executors:
            if self._execute(task, attempt, executor, root, moved) != 0:
                return "EXECUTOR_ERROR"
        for each in outputs:
            shutil.copy(f"{root}/{each['path']}", each["url"].removeprefix("file://"))
        return "COMPLETE"

    def _execute(self, task, attempt, executor, root, moved):
        with self._lock:
            if task.state == "CANCELED":
                return None
            step = Step(time.time())
            process = self._processes[task.id] = subprocess.Popen(
                [moved(word) for word in executor["command"]],
                cwd=f"{root}/{executor.get('workdir') or ''}",
                env={"HOME": root, "TMPDIR": root} | self.environment | (executor.get("env") or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                start_new_session=True,
            )
            task.state = "RUNNING"
            attempt.steps.append(step)
        stdout, stderr = process.communicate()
        with self._lock:
            del self._processes[task.id]
            step.end, step.stdout, step.stderr = time.time(), stdout, stderr
            step.exit_code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        return step.exit_code
