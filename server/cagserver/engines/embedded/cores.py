"""How many threads a step on the CPU uses.

A step is hundreds of short parallel operations, each of which waits for its slowest thread. With
one core taken by other work, that makes all threads together many times slower than one alone. So
the engine gives up threads while they wait for cores, and takes back cores that fall idle.
"""

import math
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

_TASKS = Path("/proc/self/task")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_WINDOW_SECONDS = 0.25
_CROWDED = 0.4
"""The number of threads that wait for a core, on average, above which fewer are faster."""
_FREE_ENOUGH = 0.7
"""The share of a core that must be free for it to be taken back."""


def next_threads(threads: int, most: int, waiting: float, available: float) -> int:
    """`available` is the cores that were idle or the engine's own, on average."""
    if waiting > _CROWDED:
        return max(1, threads - math.ceil(waiting))
    return min(most, max(threads, int(available + 1 - _FREE_ENOUGH)))


class Cores:
    """For the step loop's thread. It needs Linux's accounts; elsewhere torch's default stands."""

    def __init__(self) -> None:
        self._most = _usable_cores()
        self._use(self._most)
        self._since, self._clocks = time.monotonic(), _clocks()

    @staticmethod
    def are_accounted() -> bool:
        return (_TASKS.parent / "schedstat").exists()

    def adapt(self) -> None:
        now = time.monotonic()
        if self._most == 1 or now - self._since < _WINDOW_SECONDS:
            return
        clocks = _clocks()
        waiting, idle, busy = (
            (new - old) / (now - self._since) for new, old in zip(clocks, self._clocks, strict=True)
        )
        self._since, self._clocks = now, clocks
        threads = torch.get_num_threads()
        if (chosen := next_threads(threads, self._most, waiting, idle + busy * threads)) != threads:
            self._use(chosen)

    def _use(self, threads: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(threads)
        # That also set the default of threads that have yet to use torch, such as an embedder's.
        # Once a process has more OpenMP workers than processors, they all sleep between
        # operations, which slows every step by half. So others get only spare processors.
        spare = max(1, (len(os.sched_getaffinity(0)) - self._most) // 4)
        other = threading.Thread(target=torch.set_num_threads, args=(min(spare, threads),))
        other.start()
        other.join()


def limit_kernel_caches() -> None:
    """oneDNN keeps 0.6 MB for each shape of product it has seen, by default for 1,024 of them."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")  # torch's own cache in front of it


def _usable_cores() -> int:
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(chosen))
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    return len(cores) if quota == "max" else max(1, min(len(cores), int(quota) // int(period)))


def _clocks() -> tuple[float, float, float]:
    return _seconds_waited(), _seconds_idle(), time.thread_time()


def _seconds_idle() -> float:
    """Summed over the processors that this process may use."""
    ours = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(row[4]) + int(row[5]) for row in rows if row and row[0] in ours)
    return ticks / os.sysconf("SC_CLK_TCK")


def _seconds_waited() -> float:
    """The time that this process's threads have spent ready to run but without a core."""
    nanoseconds = 0
    for task in _TASKS.iterdir():
        with suppress(OSError, IndexError):  # the thread has just ended
            nanoseconds += int((task / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9
