"""CPU time and peak memory of a run, from its job row and its step rows."""

from collections.abc import Iterable
from typing import NamedTuple

from coretally.streams._slurm.values import microseconds, size_bytes, tres_entry

FIELDS = ("TotalCPU", "TRESUsageInTot", "MaxRSS", "NTasks")


class Step(NamedTuple):
    cpu_us: int | None
    sampled_cpu_us: int | None  # from TRESUsageInTot, and only where TotalCPU has nothing
    memory_bytes: int | None  # over all tasks
    task_peak_bytes: int | None
    many_tasks: bool


def read_step(total_cpu: str, usage: str, max_rss: str, tasks: str, *, job_has_cpu: bool) -> Step:
    if job_has_cpu and total_cpu != "00:00:00":  # the job row has the sum, so this part is not needed
        cpu = sampled = None
    else:
        cpu = microseconds(total_cpu, "TotalCPU")
        sampled = None if cpu else microseconds(tres_entry(usage, "cpu="), "CPU time in TRESUsageInTot")
    return Step(
        cpu,
        sampled,
        size_bytes(tres_entry(usage, "mem="), "memory size in TRESUsageInTot"),
        size_bytes(max_rss, "MaxRSS"),
        tasks not in ("", "0", "1"),
    )


def used(job_cpu_us: int | None, steps: Iterable[Step]) -> tuple[int | None, int | None, int | None]:
    """CPU milliseconds, the peak of the largest step, and the peak of the largest task.

    A job's TotalCPU is already the sum of its steps. Zero there means that no step was fetched (`-X`) or
    that none was measured (a node failure, a resize), unless a step has a sample. Slurm 25.05 and 25.11
    lose a step's TotalCPU but keep its sample. MaxRSS is one task's peak, so it stands for a step only if
    the step is not known to have more.
    """
    cpu = job_cpu_us or None
    peak = task_peak = None
    peak_known = True
    for step_cpu, sampled, memory, task, many_tasks in steps:
        if step_cpu or sampled is not None:
            cpu = (cpu or 0) + (step_cpu or sampled or 0)
        if task is not None:
            task_peak = max(task, task_peak or 0)
            peak_known = peak_known and (memory is not None or not many_tasks)
        if memory is not None or task is not None:
            peak = max(memory or 0, task or 0, peak or 0)
    return None if cpu is None else cpu // 1000, peak if peak_known else None, task_peak
