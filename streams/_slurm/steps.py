"""CPU time and peak memory of a run, from its job row and its step rows."""

from collections.abc import Iterable
from typing import NamedTuple

from coretally.streams._slurm.values import microseconds, size_bytes, tres_entry

FIELDS = ("TotalCPU", "TRESUsageInTot", "MaxRSS", "NTasks")


class Step(NamedTuple):
    cpu_us: int | None
    counted_cpu_us: int | None  # from TRESUsageInTot, and only where TotalCPU has nothing
    memory_bytes: int | None  # over all tasks
    task_peak_bytes: int | None
    many_tasks: bool
    measured: bool
    extern: bool


def read_step(identifier: str, total_cpu: str, usage: str, max_rss: str, tasks: str, *, job_has_cpu: bool) -> Step:
    if in_job_row := job_has_cpu and total_cpu not in ("", "00:00:00"):  # it has the sum, so skip this part
        cpu = counted = None
    else:
        cpu = microseconds(total_cpu, "TotalCPU")
        counted = None if cpu else microseconds(tres_entry(usage, "cpu="), "CPU time in TRESUsageInTot")
    return Step(
        cpu,
        counted if total_cpu or not job_has_cpu else None,
        size_bytes(tres_entry(usage, "mem="), "memory size in TRESUsageInTot"),
        size_bytes(max_rss, "MaxRSS"),
        tasks not in ("", "0", "1"),
        bool(in_job_row or cpu or counted is not None or max_rss),
        identifier.endswith(".extern"),
    )


def used(job_cpu_us: int | None, steps: Iterable[Step]) -> tuple[int | None, int | None, int | None]:
    """CPU milliseconds, the peak of the largest step, and the peak of the largest task.

    A job's TotalCPU is already the sum of its steps. Zero there means that no step was fetched (`-X`) or
    that none was measured (a node failure, a resize), unless a step's own counter says so. Slurm 25.05 and
    25.11 lose a step's TotalCPU but keep that counter. MaxRSS is one task's peak, so it stands for a step only
    if the step is not known to have more.
    """
    cpu = job_cpu_us or None
    peak = task_peak = None
    peak_known = True
    working = measured = only_extern = False
    for step_cpu, counted, memory, task, many_tasks, step_measured, extern in steps:
        if extern:
            only_extern = step_measured
        else:
            working, measured = True, measured or step_measured
        if step_cpu or counted is not None:
            cpu = (cpu or 0) + (step_cpu or counted or 0)
        if task is not None:
            task_peak = max(task, task_peak or 0)
            peak_known = peak_known and (memory is not None or not many_tasks)
        if memory is not None or task is not None:
            peak = max(memory or 0, task or 0, peak or 0)
    if only_extern and working and not measured and (cpu or 0) < 1_000_000:
        return None, None, None  # the extern step idles beside the work, and says nothing about it
    return None if cpu is None else cpu // 1000, peak if peak_known else None, task_peak
