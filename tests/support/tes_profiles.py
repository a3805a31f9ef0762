"""Tasks in a form that belongs to no TES server, and the way each real server writes them out."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone

STANDARD = "/ga4gh/tes/v1"

# Every field of a task, with the value that Protocol Buffers give it when it is unset.
_OUTPUT = {"name": "", "description": "", "url": "", "path": "", "type": "FILE"}
_EXECUTOR = {"image": "", "command": [], "workdir": "", "stdin": "", "stdout": "", "stderr": "", "env": {}}
_EXECUTOR_LOG = {"start_time": "", "end_time": "", "stdout": "", "stderr": "", "exit_code": 0}
_LOG = {"start_time": "", "end_time": "", "metadata": {}, "logs": [_EXECUTOR_LOG], "system_logs": []}
_RESOURCES = {"cpu_cores": 0, "ram_gb": 0, "disk_gb": 0, "preemptible": False, "zones": [], "backend_parameters": {}}
_TASK = {
    "id": "",
    "state": "UNKNOWN",
    "name": "",
    "description": "",
    "creation_time": "",
    "inputs": [_OUTPUT | {"content": ""}],
    "outputs": [_OUTPUT],
    "resources": _RESOURCES,
    "executors": [_EXECUTOR],
    "volumes": [],
    "tags": {},
    "logs": [_LOG | {"outputs": [{"url": "", "path": "", "size_bytes": "0"}]}],
}
_OMIT = object()


@dataclass(slots=True)
class Step:
    """What one executor did."""

    start: float
    end: float | None = None
    exit_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None


@dataclass(slots=True)
class Attempt:
    start: float | None = None
    end: float | None = None
    steps: list = field(default_factory=list)


@dataclass(slots=True)
class Task:
    id: str
    place: object  # its sort key in a listing
    created: float
    document: dict  # as submitted, in snake_case
    state: str = "QUEUED"
    attempts: list = field(default_factory=list)
    metadata: dict | None = None
    user: str | None = None
    group: str | None = None
    secret: str | None = None


def _file(secret, kind):
    url = f"https://user:{secret}-{kind}-password@files.example.org/data?signature={secret}-{kind}-signature"
    return {"url": url, "path": f"/data/{secret}-{kind}-path"}


def with_secret(document, secret):
    """`secret-FIELD` in every submitted field that can carry one. `Profile.render` does the same for the logs."""

    def file(kind):
        return _file(secret, kind) | {key: f"{secret}-{kind}-{key}" for key in ("name", "description")}

    executor = {key: f"/{secret}-{key}-path" for key in ("workdir", "stdin", "stdout", "stderr")} | {
        "image": f"images.example.org/{secret}-image",
        "command": ["login", f"--password={secret}-command"],
        "env": {"PASSWORD": f"{secret}-env-value", f"{secret}-env-key": "1"},
    }
    parameters = {f"{secret}-parameter-key": f"{secret}-parameter-value"}
    return document | {
        "description": f"{document['description'] or ''} {secret}-description".lstrip(),
        "inputs": [file("input") | {"content": f"{secret}-content"}],
        "outputs": [file("output")],
        "resources": document["resources"] | {"zones": [f"{secret}-zone"], "backend_parameters": parameters},
        "executors": [executor],
        "volumes": [f"/{secret}-volume"],
        "tags": (document["tags"] or {}) | {f"{secret}-tag-key": f"{secret}-tag-value"},
        "extension": f"{secret}-unknown-field",
    }


def _iso(seconds, zone, further_digits):
    """No trailing zeros. Digits beyond a full microsecond are small, so that rounding and cutting agree."""
    text = datetime.fromtimestamp(seconds, zone).isoformat(timespec="microseconds")
    fraction = text[19:26].rstrip("0").rstrip(".")
    return text[:19] + fraction + (further_digits if len(fraction) == 7 else "") + text[26:]


class Profile:
    """A subclass gives `new_id`, `time`, `unset` and `entries`."""

    bases = (STANDARD,)  # the first is the one in the server's URL
    version = "1.1.0"
    filters = ("name_prefix", "state", "tag_key", "tag_value")
    newest_first = False
    token_is_id = False  # if so, every full page has a token, the last one too
    token_holds_filters = False
    refuses_large_pages = False
    expired_status = 400

    def place(self, id, created, number):
        return created, number

    def key(self, name):
        return name

    def metadata(self, task, attempt):
        return {}

    def page(self, tasks, token):
        return self._write({"next_page_token": token}, {"next_page_token": ""}) | {"tasks": tasks}

    def render(self, task, view):
        if view == "MINIMAL":
            return {"id": task.id, "state": task.state}
        full, inputs = view == "FULL", task.document.get("inputs")
        document = task.document | {
            "id": task.id,
            "state": task.state,
            "creation_time": self.time(task.created),
            "inputs": inputs if full or not inputs else [each | {"content": None} for each in inputs],
            "logs": [self._log(task, attempt, full) for attempt in self.entries(task)] or None,
        }
        return self._write(document, _TASK)

    def _times(self, span):
        times = {"start_time": span.start, "end_time": span.end}
        return {key: self.time(seconds) for key, seconds in times.items() if seconds is not None}

    def _log(self, task, attempt, full):
        steps = [self._times(step) | {"exit_code": step.exit_code} for step in attempt.steps]
        metadata = self.metadata(task, attempt) | (task.metadata or {})
        log = self._times(attempt) | {"logs": steps, "metadata": metadata}
        if secret := task.secret:
            metadata[f"{secret}-metadata-key"] = f"{secret}-metadata-value"
            log["outputs"] = [_file(secret, "log-output") | {"size_bytes": "1024"}]
            log["system_logs"] = [f"docker run --env PASSWORD={secret}-system-log"] if full else None
        if full:
            for entry, step in zip(steps, attempt.steps, strict=True):
                for stream in ("stdout", "stderr"):
                    entry[stream] = f"{secret}-{stream}-text" if secret else getattr(step, stream)
        return log

    def _write(self, given, shape):
        """Apply the key style and the unset values. The keys of free maps, such as tags, stay as they are."""
        written = {}
        for name in shape | given:
            value, zero = given.get(name), shape.get(name)
            if zero and isinstance(zero, list):
                value, zero = value and [self._write(each, zero[0]) for each in value], []
            elif zero and isinstance(zero, dict):
                value, zero = value and self._write(value, zero), None
            if (value := self.unset(value, zero)) is not _OMIT:
                written[self.key(name)] = value
        return written


class Funnel(Profile):
    bases = (STANDARD, "/v1", "")
    newest_first = token_is_id = True

    def new_id(self, created, number):
        return f"{int(created):08x}{number:012x}"

    def time(self, seconds):
        return _iso(seconds, timezone(timedelta(hours=-7)), "123")

    def unset(self, value, zero):
        return zero if value is None else value

    def metadata(self, task, attempt):
        return {} if attempt.start is None else {"hostname": "node01"}

    def entries(self, task):
        """One entry, in which each field keeps its value until a later attempt writes over it."""
        if not task.attempts:
            return [Attempt()] if task.metadata else []
        entry = Attempt()
        for attempt in task.attempts:
            steps = list(attempt.steps)
            for index, (old, new) in enumerate(zip(entry.steps, steps, strict=False)):
                if new.end is None:
                    steps[index] = Step(new.start, old.end, old.exit_code, old.stdout, old.stderr)
            start = entry.start if attempt.start is None else attempt.start
            end = entry.end if attempt.end is None else attempt.end
            entry = Attempt(start, end, steps + entry.steps[len(steps) :])
        return [entry]


class OldFunnel(Funnel):
    bases = ("/v1", STANDARD, "")
    version = "1.0.0"
    filters = ("name_prefix",)

    def key(self, name):
        return re.sub("_(.)", lambda found: found[1].upper(), name)

    def unset(self, value, zero):
        return value if value and value != zero else _OMIT

    def page(self, tasks, token):
        return {key: value for key, value in super().page(tasks, token).items() if value}

    def render(self, task, view):
        return {key: value for key, value in super().render(task, view).items() if (key, value) != ("state", "UNKNOWN")}


class Tesk(Profile):
    version = "1.0.0"
    filters = ()
    expired_status = 500  # Kubernetes says 410, and TESK turns an error from Kubernetes into 500

    def new_id(self, created, number):
        return f"task-{number * 0x9E3779B1 % 2**32:08x}"  # an odd factor scatters the numbers and repeats none

    def place(self, id, created, number):
        return id

    def time(self, seconds):
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")

    def unset(self, value, zero):
        return _OMIT if value in (None, [], {}) else value

    def metadata(self, task, attempt):
        return {"USER_ID": task.user or "anonymousUser"} | ({"GROUP_NAME": task.group} if task.group else {})

    def entries(self, task):
        """One entry, for the Kubernetes Job, which keeps its start time when a pod is replaced."""
        attempts = task.attempts or [Attempt()]
        return [Attempt(attempts[0].start, attempts[-1].end, attempts[-1].steps)]


class Azure(Profile):
    bases = ("/v1",)
    token_holds_filters = refuses_large_pages = True

    def new_id(self, created, number):
        return f"{number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}"

    def time(self, seconds):
        return _iso(seconds, UTC, "4")

    def unset(self, value, zero):
        return value

    def metadata(self, task, attempt):
        machine = {"vm_size": "Standard_D16_v3", "vm_vcpus_available": "16", "vm_memory_in_gib": "64.0"}
        return {} if attempt.start is None else machine

    def entries(self, task):
        return task.attempts or ([Attempt()] if task.metadata else [])


PROFILES = {"funnel": Funnel(), "funnel-old": OldFunnel(), "tesk": Tesk(), "azure": Azure()}
