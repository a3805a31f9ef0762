"""The documents that HPCCloud and Cumulus keep in Girder, and a ParaView taskflow that moves through them.

All of it follows a reading of the source, not a running server: see `tests.support.girder`.
"""

import itertools
import threading
from copy import deepcopy
from datetime import UTC, datetime
from functools import wraps

PARAVIEW = "hpccloud.taskflow.paraview.visualizer"
CLUSTER = "cumulus.taskflow.cluster"
SETUP, STOP, MONITOR = f"{CLUSTER}.setup_cluster", f"{CLUSTER}.job_terminate", "cumulus.tasks.job.monitor_job"
CREATE, SUBMIT = f"{PARAVIEW}.create_paraview_job", f"{PARAVIEW}.submit_paraview_job"
WATCH, UPLOAD = f"{PARAVIEW}.monitor_paraview_job", f"{PARAVIEW}.upload_output"
CLEAN = f"{PARAVIEW}.cleanup_proxy_entries"
LONG_AGO = 1_500_000_000


def iso(at):
    """As Girder writes a date from MongoDB: whole milliseconds, and no fraction if that is zero."""
    return datetime.fromtimestamp(round(at, 3), UTC).isoformat()


def locked(method):
    @wraps(method)
    def call(self, *arguments, **options):
        with self.lock:
            return method(self, *arguments, **options)

    return call


class Store:
    """`documents[collection][id]` is the stored document, which a test may edit."""

    def __init__(self):
        self.lock, self.secret, self._counter = threading.RLock(), None, itertools.count(1)
        self.documents = {
            name: {} for name in ("user", "clusters", "projects", "simulations", "taskflows", "tasks", "jobs")
        }
        self.admin = self.add_user("admin", admin=True)

    def object_id(self, at):
        return f"{int(at):08x}c0ffee0000{next(self._counter):06x}"

    def insert(self, collection, at, owner, **fields):
        key = self.object_id(at)
        access = {"groups": [], "users": [{"flags": [], "id": owner or key, "level": 2}]}
        self.documents[collection][key] = document = {"_id": key, "access": access, **fields}
        return document

    @locked
    def add_user(self, login, admin=False, public=True):
        names = {"login": login, "firstName": login.title(), "lastName": "Example", "email": f"{login}@example.org"}
        rest = {"emailVerified": False, "groupInvites": [], "groups": [], "otp": False, "size": 0, "status": "enabled"}
        made = self.insert("user", LONG_AGO, None, admin=admin, public=public, created=iso(LONG_AGO), **names, **rest)
        return made["_id"]

    @locked
    def add_cluster(self, name, type="trad", scheduler=None, owner=None):
        """`scheduler` defaults to slurm, but to sge for ec2, which Cumulus provisions with nothing else."""
        owner, cloud = owner or self.admin, type == "ec2"
        config = {
            "host": "login.example.org",
            "paraview": {"installDir": "/opt/paraview"},
            "scheduler": {"type": scheduler or ("sge" if cloud else "slurm")},
            "ssh": {"user": "ubuntu" if cloud else "hpccloud"},
        }
        fields = {"name": name, "type": type, "status": "running", "userId": owner, "config": config, "log": []}
        cluster = self.insert("clusters", LONG_AGO, owner, **fields)
        if cloud:
            cluster["profileId"] = self.object_id(LONG_AGO)
            config["launch"] = {"spec": "ec2", "params": {"node_instance_count": 1, "node_instance_type": "m4.large"}}
        config["ssh"]["key"] = cluster.get("profileId", cluster["_id"])
        return cluster["_id"]

    @locked
    def paraview(self, owner, cluster, at, name="visualization", queue_job_id="4101", secret=None, project=None):
        """A taskflow whose first step awaits a worker, in a new simulation and, unless `project` is an id, project."""
        self.secret = secret or self.secret
        return ParaView(self, owner, cluster, at, name, queue_job_id, secret, project)


class ParaView:
    """Each of submit, queue, run, upload and complete first takes the earlier steps that were left out."""

    def __init__(self, store, owner, cluster, at, name, queue_job_id, secret, project):
        self.lock, self._store, self._owner, self._secret = store.lock, store, owner, secret
        self._cluster, self._queue_job_id = store.documents["clusters"][cluster], queue_job_id
        self.job, self.job_id, self.slurm_name, self.tasks, self._reached = None, None, None, [], 0
        kind = f"{PARAVIEW}.ParaViewTaskFlow"
        self.taskflow = store.insert("taskflows", at, owner, taskFlowClass=kind, status="created", log=[])
        self.id = self.taskflow["_id"]
        self._start(SETUP, at, "created")

        def described(collection, label, **fields):
            text, metadata = self._text(f"{label}-description"), {"note": self._text(f"{label}-metadata")}
            fields |= {"userId": owner, "created": iso(at), "updated": iso(at), "folderId": store.object_id(at)}
            return store.insert(collection, at, owner, name=name, description=text, metadata=metadata, **fields)["_id"]

        def step(kind, **metadata):
            return {"type": kind, "status": "created", "folderId": store.object_id(at), "metadata": metadata}

        steps = {
            "Introduction": step("information", alwaysAvailable=True),
            "Visualization": step("output", taskflowId=self.id, sessionId=self._text("sessionId")) | {"view": "run"},
        }
        self.project_id = project or described("projects", "project", type="Visualizer", steps=list(steps))
        self.simulation_id = described(
            "simulations", "simulation", projectId=self.project_id, steps=steps, active="Visualization", disabled=[]
        )
        if secret:
            store.documents["user"][owner]["email"] = f"{self._text('email')}@example.org"
            self._cluster["config"]["ssh"]["passphrase"] = self._text("passphrase")
            self._cluster["config"]["jobOutputDir"] = self._text("cluster-config")
            self._log(self._cluster, "cluster", at)
            self._log(self.taskflow, "taskflow", at)

    def submit(self, at):
        """The job exists, and the step that hands it to the scheduler is running."""
        self._advance(1, at)

    def queue(self, at):
        self._advance(2, at)

    def run(self, at):
        self._advance(3, at)

    def upload(self, at):
        """The job has left the scheduler's queue, for whatever reason."""
        self._advance(4, at)

    def complete(self, at):
        self._advance(5, at)

    @locked
    def terminate(self, at):
        """The user's request, up to the point where only the step already under way is left."""
        self.taskflow["status"] = "terminating"
        self._start(STOP, at)
        self._start(CLEAN, at)
        if self.job:  # even one that has ended, which nothing then moves on from terminating
            self.job["status"] = "terminating" if "queueJobId" in self.job else "terminated"
        self._finish(STOP)
        self._finish(CLEAN)

    @locked
    def terminated(self, at):
        if not any(task["name"] == STOP for task in self.tasks):
            self.terminate(at)
        if (current := self._current()) == MONITOR:
            self.job["status"] = "terminated"
        if current:
            self._finish(current)

    @locked
    def fail(self, at):
        """The scheduler reports a failed job. No step raises, so the taskflow ends as complete.

        With no job in the scheduler's queue, this is `crash`.
        """
        if self._current() != MONITOR:
            self.crash(at)
            return
        self.job["status"] = "error"
        self._start(UPLOAD, at)
        self._finish(MONITOR)
        self._finish(UPLOAD)

    @locked
    def crash(self, at):
        """The step under way raises. Only a failed submission marks the job; otherwise its status is left stale."""
        current = self._current()
        assert current, "the flow has ended"
        if current == SUBMIT:
            self.job["status"] = "unexpectederror"
        elif current == MONITOR:
            self._cluster["status"] = "error"
        self._finish(current, "error")

    @locked
    def delete(self, force=False, keep_simulation=False):
        """The simulation goes. Cumulus refuses to delete a running taskflow, and leaves the job behind.

        `force` removes the taskflow and the job regardless, as an administrator might in the database.
        """
        documents = self._store.documents
        if not keep_simulation:
            documents["simulations"].pop(self.simulation_id, None)
        if force or self.taskflow["status"] != "running":
            documents["taskflows"].pop(self.id, None)
            for task in self.tasks:
                documents["tasks"].pop(task["_id"], None)
        if force:
            documents["jobs"].pop(self.job_id, None)

    @locked
    def _advance(self, stage, at):
        assert stage > self._reached and self._current(), "the flow is past that point"
        assert self.taskflow["status"] != "terminating", "the flow is terminating"
        for move in (self._submit, self._queue, self._run, self._upload, self._complete)[self._reached : stage]:
            move(at)
        self._reached = stage

    def _submit(self, at):
        text = self._text
        self._follow(SETUP, CREATE, at)
        fields = {"name": "paraview", "status": "created", "userId": self._owner, "input": [], "output": [], "log": []}
        self.job = self._store.insert("jobs", at, self._owner, commands=[f"pvpython {text('commands')}"], **fields)
        self.job_id, self.slurm_name = self.job["_id"], f"paraview-{self.job['_id']}"
        if self._secret:  # ParaView leaves these empty; other flows fill them
            self.job["params"], self.job["metadata"] = {"sessionKey": text("params")}, {"note": text("job-metadata")}
            self.job["input"] = [{"path": text("input")}]
            self.job["output"] = [{"path": text("output"), "tail": True, "content": [text("tailed-output")]}]
            self._log(self.job, "job", at)
        cluster, job = ({k: v for k, v in d.items() if k not in ("access", "log")} for d in (self._cluster, self.job))
        self.taskflow["meta"] = deepcopy({"cluster": cluster, "jobs": [job], "sessionKey": text("sessionKey")})
        self._log(self.taskflow, "taskflow", at)
        self._follow(CREATE, SUBMIT, at)

    def _queue(self, at):
        folder = f"{self._cluster['config'].get('jobOutputDir', 'jobs')}/{self.job_id}"
        self.job.update(status="queued", queueJobId=self._queue_job_id, dir=folder, timings={})
        self._follow(SUBMIT, WATCH, at)
        self._follow(WATCH, MONITOR, at)

    def _run(self, _):
        self.job["status"] = "running"

    def _upload(self, at):
        self.job["status"] = "uploading"
        self._follow(MONITOR, UPLOAD, at)

    def _complete(self, _):
        self.job["status"] = "complete"
        self._finish(UPLOAD)

    def _text(self, field):
        return f"{self._secret or 'plain'}-{field}"

    def _log(self, document, label, at):
        document["log"].append({"created": at, "levelname": "INFO", "msg": self._text(f"{label}-log"), "args": []})

    def _current(self):
        return next((task["name"] for task in self.tasks if task["status"] in ("created", "running")), None)

    def _follow(self, done, following, at):
        """A step schedules its successor before it ends, so the flow is never complete in between."""
        self._start(following, at)
        self._finish(done)

    def _start(self, name, at, status="running"):
        fields = {"taskFlowId": self.id, "name": name, "status": status, "created": iso(at), "log": []}
        self.tasks.append(self._store.insert("tasks", at, self._owner, **fields))
        self._log(self.tasks[-1], "task", at)
        self._roll_up()

    def _finish(self, name, status="complete"):
        next(task for task in reversed(self.tasks) if task["name"] == name)["status"] = status
        self._roll_up()

    def _roll_up(self):
        states = [task["status"] for task in self.tasks]
        self.taskflow["activeTaskCount"] = active = states.count("created") + states.count("running")
        if self.taskflow["status"] == "terminating":
            self.taskflow["status"] = "terminating" if active else "terminated"
        elif len(set(states)) == 1:
            self.taskflow["status"] = states[0]
        else:
            self.taskflow["status"] = "error" if "error" in states else "running"
