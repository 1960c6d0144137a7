"""Notices changes to the documents and the settings, and reloads once they have come to rest.

It polls. Network shares and container mounts send no events, so polling is needed in any case,
and a pass that only reads file metadata is cheap enough to be the one mechanism.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path

from cagserver.corpus.loader import Loader
from cagserver.documents.folders import Rested, StillChanging

_POLL_SECONDS = 0.25
_SHARE_OF_A_CORE = 0.03
"""Large folders are polled less often, so that they cost no more than this."""
_OVERDUE_SECONDS = 30
_RETRY_SECONDS = 1


class Debounce:
    """Tells when something that differs from what is served has rested for long enough."""

    def __init__(self, settle: float) -> None:
        self._settle = settle
        self._seen: deque[tuple[float, Hashable]] = deque()
        self._differs_since: float | None = None

    def observe(self, now: float, snapshot: Hashable, served: Hashable) -> Rested | None:
        if snapshot == served:
            self._seen.clear()
            self._differs_since = None
            return None
        if self._differs_since is None:
            self._differs_since = now
        if not self._seen or self._seen[-1][1] != snapshot:
            self._seen.append((now, snapshot))
        # The first that is kept shows how things stood one settling time ago.
        while len(self._seen) > 1 and self._seen[1][0] <= now - self._settle:
            self._seen.popleft()
        since, earlier = self._seen[0]
        if len(self._seen) == 1:
            return Rested(snapshot) if now - since >= self._settle else None
        if now - self._differs_since >= _OVERDUE_SECONDS + self._settle:
            self._differs_since = now
            return Rested(earlier, overdue=True)
        return None


class FolderWatcher:
    def __init__(self, loader: Loader, settle: float) -> None:
        self._loader, self._debounce = loader, Debounce(settle)
        self._pause = 0.0

    async def poll(self) -> None:
        await asyncio.sleep(self._pause)
        loader, self._pause = self._loader, _POLL_SECONDS

        def look() -> tuple[Hashable, float]:
            began = time.thread_time()
            return loader.tenant.folders.snapshot(), time.thread_time() - began

        if loader.lock.locked():
            return
        if loader.has_new_settings:
            await loader.load("settings", with_grace=True)
            return
        snapshot, cost = await asyncio.to_thread(look)
        self._pause = max(_POLL_SECONDS, cost / _SHARE_OF_A_CORE)
        if rested := self._debounce.observe(time.monotonic(), snapshot, loader.reader.seen):
            with contextlib.suppress(StillChanging):
                await loader.load("watcher", rested=rested, with_grace=True)
        await loader.follow_plan()


class SettingsWatcher:
    def __init__(self, file: Path | None, settle: float, apply: Callable[[], bool]) -> None:
        """`apply` says whether it could. If not it is tried again, as the cause may pass."""
        self._file, self._debounce, self._apply = file, Debounce(settle), apply
        self._applied: Hashable = None  # it may have been edited during the start

    async def poll(self) -> None:
        stamp = await asyncio.to_thread(_stamp, self._file)
        if self._debounce.observe(time.monotonic(), stamp, self._applied) == Rested(stamp):
            if self._apply():
                self._applied = stamp
            else:
                await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)


def _stamp(path: Path | None) -> Hashable:
    with contextlib.suppress(OSError):
        if path:
            stat = path.stat()
            return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None
