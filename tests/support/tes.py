"""A GA4GH TES server on loopback that answers as Funnel, TESK or TES on Azure does, and stages their faults."""

import base64
import json
import threading
import time
import uuid
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from itertools import count, islice, zip_longest
from operator import attrgetter
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.loopback import Handler, Server
from tests.support.tes_profiles import PROFILES, Attempt, Step, Task, with_secret
from tests.support.tes_runner import Runner

__all__ = ["PROFILES", "TesServer"]

DEFAULT_PAGE, LARGEST_PAGE = 256, 2047
_PLACE = attrgetter("place")


@dataclass
class Request:
    method: str
    path: str
    query: dict  # of equal keys the last wins
    headers: Message = field(repr=False)  # names are looked up in any case
    time: float  # time.monotonic()
    status: int | None = None  # None until there is a reply


@dataclass
class _Fault:
    status: int
    times: float
    when: Callable | None
    headers: dict


class _Refused(Exception):
    def __init__(self, status, message, headers=None):
        self.status, self.message, self.headers = status, message, headers or {}


def _document(name, cores, ram_gb, tags, description):
    resources, executors = {"cpu_cores": cores, "ram_gb": ram_gb}, [{"image": "alpine", "command": ["true"]}]
    return {"name": name, "description": description, "tags": tags, "resources": resources, "executors": executors}


def _matches(task, filters):
    tags = task.document.get("tags") or {}
    wanted = zip_longest(filters.get("tag_key", ()), filters.get("tag_value", ()))
    return (
        (task.document.get("name") or "").startswith(filters.get("name_prefix", [""])[-1])
        and task.state in filters.get("state", [task.state])
        and all(key in tags and value in (None, "", tags[key]) for key, value in wanted)
    )


class TesServer:
    """`token` is a bearer token and `basic` a (user, password) pair; either lets a client in. Times are epoch seconds.

    A test may set these at any time, as it may `token` and `basic`:

    on_request      called with each request before it is answered; may block or change tasks
    error_body      text that is the body of every error reply
    expired_status  the status for a page token that is not known
    repeat_tokens   if true, no listing ends: each page carries the token that it was asked for with

    An exception in a hook is raised again when the `with` block ends.
    Posted tasks really run. `posted` has their documents by id, and `ran` has those that have ended.
    """

    def __init__(self, profile="funnel", token=None, basic=None):
        self.profile, self.token, self.basic = profile, token, basic
        self._profile = PROFILES[profile]
        self.on_request, self.error_body = None, None
        self.expired_status, self.repeat_tokens = self._profile.expired_status, False
        self.requests, self.posted = [], {}
        self._tasks, self._listing, self._cursors, self._faults = {}, [], {}, []
        self._lock, self._numbers = threading.RLock(), count(1)
        self.runner = Runner(self._lock)
        self.ran = self.runner.ran
        self._server = Server(self, _Handler)
        self.url = self._server.url + self._profile.bases[0]

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        try:
            self._server.stop()
        finally:
            self.runner.stop()
        if self.runner.errors:
            raise self.runner.errors[0]

    def add(
        self, name="task", *, id=None, cores=1, ram_gb=None, tags=None, description=None, created=None,
        user=None, group=None, metadata=None, secret=None,
    ):  # fmt: skip
        """Queue a task and return its id. Only TESK shows `user` and `group`. A `secret` also sets `error_body`."""
        document = _document(name, cores, ram_gb, tags, description)
        if secret:
            document, self.error_body = with_secret(document, secret), f'{{"message": "{secret}-error-body"}}'
        return self._add(document, id, created, metadata=metadata, user=user, group=group, secret=secret).id

    def add_finished(
        self, n, *, start=None, seconds=60, every=0, name="task", cores=1, ram_gb=None, tags=None, user=None
    ):
        """Add complete tasks that start `every` seconds apart, and return their ids. By default the last just ended."""
        start = int(time.time()) - seconds - every * (n - 1) if start is None else start
        document, tasks = _document(name, cores, ram_gb, tags, None), []
        attempts = {
            at: Attempt(at, at + seconds, [Step(at, at + seconds, 0)]) for at in {start + every * i for i in range(n)}
        }
        with self._lock:
            for index in range(n):
                at = start + every * index
                tasks.append(self._new(document, None, at, state="COMPLETE", attempts=[attempts[at]], user=user))
            self._listing += tasks
            self._listing.sort(key=_PLACE)
        return [task.id for task in tasks]

    def start(self, id, at):
        with self._lock:
            task = self._tasks[id]
            task.state, task.attempts[-1:] = "RUNNING", [Attempt(at, None, [Step(at)])]

    def end(self, id, at, state="COMPLETE", exit_code=0):
        """End the latest attempt. A task that never started gets an end time and nothing else."""
        with self._lock:
            task = self._tasks[id]
            last = task.attempts[-1] if task.attempts else Attempt()
            steps = [Step(step.start, at, exit_code) for step in last.steps]
            task.state, task.attempts[-1:] = state, [Attempt(last.start, at, steps)]

    def set_state(self, id, state):
        """Change the state, to any text, and leave the logs as they are."""
        with self._lock:
            self._tasks[id].state = state

    def retry(self, id, at=None):
        """Begin another attempt, which runs from `at` or else stays queued. The one before is left as it is."""
        with self._lock:
            self._tasks[id].attempts.append(Attempt())
            self.set_state(id, "QUEUED")
            if at is not None:
                self.start(id, at)

    def purge(self, id):
        with self._lock:
            del self._listing[bisect_left(self._listing, self._tasks.pop(id).place, key=_PLACE)]

    def fail(self, status, times=1, when=None, retry_after=None):
        """Refuse the next requests, or the next for which `when(request)` is true. `times` may be infinite."""
        headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        with self._lock:
            self._faults.append(_Fault(status, times, when, headers))

    def recover(self):
        """Forget what is left of the calls to `fail`."""
        with self._lock:
            self._faults.clear()

    def expire_tokens(self):
        with self._lock:
            self._cursors.clear()

    def _new(self, document, id, created, **fields):
        number = next(self._numbers)
        id = id or self._profile.new_id(created, number)
        assert id not in self._tasks, f"there is already a task {id}"
        task = self._tasks[id] = Task(id, self._profile.place(id, created, number), created, document, **fields)
        return task

    def _add(self, document, id=None, created=None, **fields):
        with self._lock:
            task = self._new(document, id, time.time() if created is None else created, **fields)
            insort(self._listing, task, key=_PLACE)
        return task

    def _answer(self, request, query, body):
        """The status, the further headers and the body."""
        self.requests.append(request)
        if hook := self.on_request:
            hook(request)
        try:
            with self._lock:
                self._admit(request)
                return 200, {}, json.dumps(self._route(request, query, body))
        except _Refused as refused:
            return refused.status, refused.headers, self.error_body or json.dumps({"message": refused.message})

    def _admit(self, request):
        for fault in self._faults:
            if fault.times > 0 and (fault.when is None or fault.when(request)):
                fault.times -= 1
                raise _Refused(fault.status, "staged fault", fault.headers)
        accepted = [f"Bearer {self.token}"] if self.token else []
        if self.basic:
            accepted.append("Basic " + base64.b64encode(":".join(self.basic).encode()).decode())
        if accepted and request.headers["Authorization"] not in accepted:
            raise _Refused(401, "unauthorized", {"WWW-Authenticate": accepted[0].split()[0]})

    def _route(self, request, query, body):
        base = next((base for base in self._profile.bases if request.path.startswith(f"{base}/")), None)
        parts = [] if base is None else [unquote(part) for part in request.path[len(base) + 1 :].split("/")]
        if (view := request.query.get("view", "MINIMAL")) not in ("MINIMAL", "BASIC", "FULL"):
            raise _Refused(400, "unknown view")
        match request.method, *parts:
            case "GET", "service-info":
                kind = {"group": "org.ga4gh", "artifact": "tes", "version": self._profile.version}
                owner = {"name": "Example", "url": "https://example.org"}
                return {
                    "id": "org.example.tes",
                    "name": self.profile,
                    "type": kind,
                    "organization": owner,
                    "version": "1",
                }
            case "GET", "tasks":
                return self._list(
                    request.query, {key: query[key] for key in self._profile.filters if key in query}, view
                )
            case "GET", "tasks", id:
                return self._profile.render(self._find(id), view)
            case "POST", "tasks":
                return {"id": self._submit(body)}
            case "POST", "tasks", call if call.endswith(":cancel"):
                self.runner.cancel(self._find(call.removesuffix(":cancel")))
                return {}
        raise _Refused(404, "no such path")

    def _find(self, id):
        if id not in self._tasks:
            raise _Refused(404, f"task not found: {id}")
        return self._tasks[id]

    def _submit(self, body):
        try:
            document = json.loads(body)
        except ValueError:
            raise _Refused(400, "the body is not JSON") from None
        if not isinstance(document, dict) or not document.get("executors"):
            raise _Refused(400, "a task needs an executor")
        task = self._add(document)
        self.posted[task.id] = document
        self.runner.submit(task)
        return task.id

    def _list(self, query, filters, view):
        profile, size, token = self._profile, query.get("page_size") or "0", query.get("page_token")
        if not size.isdecimal() or (profile.refuses_large_pages and int(size) > LARGEST_PAGE):
            raise _Refused(400, "bad page size")
        size = min(int(size) or DEFAULT_PAGE, LARGEST_PAGE)
        if token and token not in self._cursors:
            raise _Refused(self.expired_status, "the page token is invalid or has expired")
        place, first_filters = self._cursors[token] if token else (None, filters)
        if profile.token_holds_filters and filters != first_filters:
            raise _Refused(400, "the page token belongs to other filters")

        tasks = self._tasks_after(place)
        if filters:
            tasks = (task for task in tasks if _matches(task, filters))
        page = list(islice(tasks, size))
        more = len(page) == size if profile.token_is_id else next(tasks, None) is not None
        following = token if self.repeat_tokens else None
        if not following and page and (more or self.repeat_tokens):
            opaque = base64.b64encode(b"\xfb\xff\xfe" + uuid.uuid4().bytes).decode()  # has + / =, which need quoting
            following = page[-1].id if profile.token_is_id else opaque
            self._cursors[following] = page[-1].place, filters
        return profile.page([profile.render(task, view) for task in page], following)

    def _tasks_after(self, place):
        listing = self._listing
        if self._profile.newest_first:
            indexes = reversed(range(len(listing) if place is None else bisect_left(listing, place, key=_PLACE)))
        else:
            indexes = range(0 if place is None else bisect_right(listing, place, key=_PLACE), len(listing))
        return map(listing.__getitem__, indexes)


class _Handler(Handler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.body()
        query = parse_qs(url.query, keep_blank_values=True)
        last = {key: values[-1] for key, values in query.items()}
        request = Request(self.command, url.path, last, self.headers, time.monotonic())
        request.status, headers, text = self.server.owner._answer(request, query, body)
        self.reply(request.status, "application/json", text.encode(), headers)

    do_POST = do_GET
