"""sacct, sacctmgr, sdiag and squeue over a JSON file, for faults and for more jobs than a test cluster can run.

It follows Slurm 22.05's measured behaviour; `tests/real` runs the real one. Run as a script, it is the commands.
"""

import json
import sys
from pathlib import Path

FIELDS = (Path(__file__).parents[1] / "data/sacct/helpformat.txt").read_text()


class FakeSlurm:
    def __init__(self, folder):
        self.bin_dir = folder / "slurm"
        self.bin_dir.mkdir()
        for program in ("sacct", "sacctmgr", "sdiag", "squeue"):
            path = self.bin_dir / program
            path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -SI "{__file__}" "{self.bin_dir}" {program} "$@"\n')
            path.chmod(0o755)
        self._state = {"rows": [], "clusters": ["hpc"], "down": False, "queued": 0, "widest": None, "fields": FIELDS}
        self._state |= {"hang": False, "cut": False, "by_id": True, "queue": []}
        self.set()

    def set(self, **state):
        self._state |= state
        (self.bin_dir / "draft").write_text(json.dumps(self._state))
        (self.bin_dir / "draft").replace(self.bin_dir / "state.json")

    def add(self, *rows):
        self.set(rows=[*self._state["rows"], *rows])

    def calls(self):
        return [json.loads(line) for line in (self.bin_dir / "calls").read_text().splitlines()]


def sacct(state, arguments):
    import os
    import signal

    def option(name):
        return arguments[arguments.index(name) + 1]

    if "--helpformat" in arguments:
        return state["fields"]
    if state["hang"]:
        signal.pause()
    if state["down"]:
        sys.exit("sacct: error: Problem talking to the database: Connection refused")
    assert (os.environ["SLURM_TIME_FORMAT"], os.environ["TZ"]) == ("%s", "UTC")
    assert {"-a", "-D", "--noheader", "--parsable"} <= set(arguments)
    fields = option("-o").split(",")
    if unknown := set(fields) - set(state["fields"].split()):
        sys.exit(f'sacct: error: Invalid field requested: "{unknown.pop()}"')
    rows = [row for row in state["rows"] if row["Cluster"] == option("-M")]
    if "-j" in arguments:
        assert "-S" not in arguments, "a window drops steps"
        ids = set(option("-j").split(",")) if state["by_id"] else set()
        rows = [r for r in rows if {str(r[n]).split(".")[0].split("_")[0] for n in ("JobIDRaw", "JobID")} & ids]
    else:
        start, end = (int(option(name).removeprefix("uts")) for name in ("-S", "-E"))
        if state["widest"] and end - start > state["widest"]:
            print("sacct: error: slurmdbd: Too wide of a date range in query", file=sys.stderr)
            sys.exit(95)
        rows = [r for r in rows if r["State"].split()[0] in option("-s").split(",") and start <= r["End"] <= end]
    if "-X" in arguments:
        rows = [row | {"TotalCPU": "00:00:00"} for row in rows if "." not in str(row["JobIDRaw"])]
    token = next(a for a in arguments if a.startswith("--delimiter=")).partition("=")[2]
    text = "".join("".join(f"{row.get(name, '')}{token}" for name in fields) + "\n" for row in rows)
    return text[:-40] if state["cut"] else text


def squeue(state, arguments):
    if state["queue"] is None:
        sys.exit("slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
    columns = [column.split(":") for column in arguments[arguments.index("-O") + 1].split(",")]
    return "".join("".join(f"{row[name]}{token}" for name, token in columns) + "\n" for row in state["queue"])


def main(folder, program, *arguments):
    state = json.loads(Path(folder, "state.json").read_text())
    with Path(folder, "calls").open("a") as calls:
        print(json.dumps([program, *arguments]), file=calls)
    if program == "sacct":
        sys.stdout.buffer.write(sacct(state, arguments).encode())
    elif program == "squeue":
        sys.stdout.buffer.write(squeue(state, arguments).encode())
    elif program == "sdiag":
        print(f"Agent queue size:     7\nDBD Agent queue size: {state['queued']}")
    else:
        print("\n".join(state["clusters"]) if "cluster" in arguments else "PrivateData = none")


if __name__ == "__main__":
    main(*sys.argv[1:])
