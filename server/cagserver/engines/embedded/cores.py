"""How many threads a step on the CPU uses.

A step is hundreds of short parallel operations, each of which waits for its slowest thread. With
one core taken by other work, that makes all threads together many times slower than one alone. So
the engine gives up threads while they wait for cores, and tries them again later.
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
_LEAST_PATIENCE = 1.0
_MOST_PATIENCE = 16.0


class ThreadPolicy:
    def __init__(self, most: int) -> None:
        self.most = self.threads = most
        self._patience = _LEAST_PATIENCE
        self._retry_at = 0.0

    def update(self, now: float, waiting: float) -> int:
        if waiting > _CROWDED and self.threads > 1:
            self.threads = max(1, self.threads - math.ceil(waiting))
            self._retry_at = now + self._patience
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        elif self.threads == self.most:
            self._patience = max(self._patience / 2, _LEAST_PATIENCE)
        elif now >= self._retry_at and waiting <= _CROWDED:
            self.threads = self.most
        return self.threads


class Cores:
    """For the step loop's thread. It needs Linux's accounts; elsewhere torch's default stands."""

    def __init__(self) -> None:
        self._policy = ThreadPolicy(_usable_cores())
        self._use(self._policy.threads)
        self.restart()

    @staticmethod
    def are_accounted() -> bool:
        return (_TASKS.parent / "schedstat").exists()

    def restart(self) -> None:
        """Begin a new measurement, after time spent idle."""
        self._since, self._waited = time.monotonic(), _seconds_waited()

    def adapt(self) -> None:
        since, waited = self._since, self._waited
        if time.monotonic() - since < _WINDOW_SECONDS:
            return
        self.restart()
        threads = self._policy.update(self._since, (self._waited - waited) / (self._since - since))
        if threads != torch.get_num_threads():
            self._use(threads)

    def _use(self, threads: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(threads)
        # That also set the default of threads that have yet to use torch, such as an embedder's.
        # Once a process has more OpenMP workers than processors, they all sleep between
        # operations, which slows every step by half. So others get only spare processors.
        spare = max(1, (len(os.sched_getaffinity(0)) - self._policy.most) // 4)
        other = threading.Thread(target=torch.set_num_threads, args=(min(spare, threads),))
        other.start()
        other.join()


def limit_kernel_caches() -> None:
    """oneDNN keeps 0.6 MB for each shape of product it has seen, by default for 1,024 of them."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def _usable_cores() -> int:
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(chosen))
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    return len(cores) if quota == "max" else max(1, min(len(cores), int(quota) // int(period)))


def _seconds_waited() -> float:
    """The time that this process's threads have spent ready to run but without a core."""
    nanoseconds = 0
    for task in _TASKS.iterdir():
        with suppress(OSError, IndexError):  # the thread has just ended
            nanoseconds += int((task / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9
