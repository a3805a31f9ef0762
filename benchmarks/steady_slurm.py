"""Slurm's commands for a cluster on which RATE jobs end each second, each with one step. It notes when a poll begins.

    steady_slurm.py LOG RATE sacct|sacctmgr|sdiag ARGUMENTS

Job N ends in the second N // RATE, so nothing is stored and an answer costs only its printing.
"""

import sys
import time

FIELDS = "Cluster JobIDRaw JobID State Submit Start End ElapsedRaw AllocCPUS AllocTRES User Account TotalCPU JobName"
FIRST_SECOND = 1_767_225_600
CORE_SECONDS = 400


def row(number: int, rate: int, step: str = "") -> dict[str, object]:
    end = FIRST_SECOND + number // rate
    cells = "hpc", f"{number}{step}", f"{number}{step}", "COMPLETED", end - 200, end - 100, end, 100, 4
    more = "cpu=4,mem=8G,node=1", f"person{number % 300}", f"account{number % 40}", "05:00.000", f"job-{number % 9973}"
    return dict(zip(FIELDS.split(), (*cells, *more), strict=True))


def sacct(log: str, rate: int, arguments: list[str]) -> str:
    def option(name: str) -> str:
        return arguments[arguments.index(name) + 1]

    if "--helpformat" in arguments:
        return FIELDS
    if "-j" in arguments:
        rows = [row(int(number), rate, step) for number in option("-j").split(",") for step in ("", ".batch")]
    else:
        start, end = (int(option(name).removeprefix("uts")) - FIRST_SECOND for name in ("-S", "-E"))
        rows = [row(number, rate) for number in range(start * rate, (end + 1) * rate)]
        note(log, f"listed {(end + 1) * rate}")
    token = next(a for a in arguments if a.startswith("--delimiter=")).partition("=")[2]
    fields = option("-o").split(",")
    return "".join("".join(f"{cells[name]}{token}" for name in fields) + "\n" for cells in rows)


def note(log: str, text: str) -> None:
    with open(log, "a") as file:  # noqa: PTH123 - pathlib would double this script's start-up
        print(text, file=file)


def main(log: str, rate: str, program: str, *arguments: str) -> None:
    if program == "sacct":
        sys.stdout.write(sacct(log, int(rate), list(arguments)))
    elif program == "sdiag":  # a poll's first call
        note(log, f"began {time.time()}")
    else:
        print("hpc" if "cluster" in arguments else "PrivateData = none")


if __name__ == "__main__":
    main(*sys.argv[1:])
