"""When to delete the KV on disk that no resident prefix needs."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cagserver.engines.vllm.prefixes import Prefixes
from cagserver.engines.vllm.process import VllmProcess
from cagserver.errors import CagError

log = logging.getLogger(__name__)


class Sweeper:
    def __init__(self, process: VllmProcess | None, prefixes: Prefixes, seconds: float) -> None:
        """It looks whether a sweep is due every so many `seconds`."""
        self.warmed_owners: set[str] = set()
        """Only these are swept unasked, as the others may still be loading."""
        self._process, self._prefixes, self._seconds = process, prefixes, seconds
        self._due = math.inf
        # One thread, so that a sweep never writes back what a later one has erased.
        self._disk = ThreadPoolExecutor(1, "cag-offload")

    def sweep_soon(self) -> None:
        """Not at once: a prefix's successor may still have its blocks to restore."""
        self._due = time.monotonic() + 3 * self._seconds

    async def run(self, is_warming: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(self._seconds)
            if time.monotonic() > self._due and not is_warming():
                await self.sweep_warmed()

    async def sweep_warmed(self) -> None:
        self._due = time.monotonic() + 60 * self._seconds
        try:
            if self.warmed_owners:
                await self.sweep(set(self.warmed_owners))
        except CagError as error:
            log.warning("%s %s", error, error.__cause__)

    async def sweep(self, owners: set[str]) -> None:
        if not (self._process and (offload := self._process.offload)):
            return
        prefixes = self._prefixes
        resident = filter(prefixes.is_resident, prefixes.held.values())
        kept = [(each.owner, prefixes.salt(each.owner), each.token_ids) for each in resident]
        try:
            await asyncio.wrap_future(self._disk.submit(offload.sweep, kept, owners))
        except OSError as error:
            raise CagError(
                "KV on disk could not be erased. Make the state folder readable and writable."
            ) from error
