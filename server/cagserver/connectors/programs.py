"""Runs git and rclone, so that neither can prompt, hang for good or outlive its sync."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile, mkstemp

from cagserver.connectors.draft import SyncFailed

SILENCE_SECONDS = 60
_LONGEST_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Finished:
    code: int
    output: Path
    errors: str


async def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    scratch: Path,
    given: bytes = b"",
    each_second: Callable[[], object] = lambda: None,
) -> Finished:
    """Anyone on the machine can read `command`, so secrets go in `environment`.

    Files stand in for pipes, which a shared SSH connection would hold open.
    """
    descriptor, output = mkstemp(dir=scratch)
    with (
        os.fdopen(descriptor, "wb") as stdout,
        TemporaryFile(dir=scratch) as stdin,
        TemporaryFile(dir=scratch) as stderr,
    ):
        stdin.write(given)
        stdin.seek(0)
        try:
            # In a session of its own it has no terminal to ask for a password on.
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise SyncFailed(f"The program {command[0]} is not installed. Install it.") from None
        try:
            code = await _wait(process, command[0], [descriptor, stderr.fileno()], each_second)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        stderr.seek(0)
        return Finished(code, Path(output), stderr.read().decode(errors="replace"))


async def _wait(
    process: asyncio.subprocess.Process,
    name: str,
    outputs: list[int],
    each_second: Callable[[], object],
) -> int:
    written, began = 0, time.monotonic()
    heard = began
    while True:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(process.wait(), 1)
        each_second()
        now, size = time.monotonic(), sum(os.fstat(each).st_size for each in outputs)
        if size > written:
            written, heard = size, now
        if now - heard > SILENCE_SECONDS:
            raise SyncFailed(f"{name} got no answer for {SILENCE_SECONDS} s.")
        if now - began > _LONGEST_SECONDS:
            raise SyncFailed(f"{name} did not finish in {_LONGEST_SECONDS // 3600} hours.")
