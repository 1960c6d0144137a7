"""The `vllm serve` process that we own."""

import asyncio
import contextlib
import hashlib
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections import deque
from pathlib import Path

from cagserver.engines.protocol import Attention
from cagserver.engines.vllm import attention, failures, guardian, launch, plugin, staging
from cagserver.engines.vllm.card import first_card
from cagserver.engines.vllm.offload import Offload, erase_stores

log = logging.getLogger(__name__)


class VllmProcess:
    def __init__(self, model_folder: Path, options: launch.VllmOptions) -> None:
        self._options = options
        self.offload: Offload | None = None
        self._may_offload = options.wants_offload
        self.without_plugin: Attention | None = None
        """Set if launches go without our attention, and says why."""
        if options.attention == "stock":
            self.without_plugin = Attention("stock", "The settings ask for it.")
        self._plugin_was_only_suspected = False
        self.weights_stamp = ""
        """Names the model's files as they were at the latest launch."""
        self.batch = launch.USUAL_BATCH
        """The requests that a rank runs at once."""
        self._model_folder = model_folder
        self._executable = launch.executable(options)
        self._folder = Path(tempfile.mkdtemp(prefix="cag-vllm-"))
        self.socket = self._folder / "api"
        self._guardian: asyncio.subprocess.Process | None = None
        self._logging: asyncio.Task[None] | None = None
        self._recent: deque[str] = deque(maxlen=1000)

    @property
    def running(self) -> bool:
        return self._guardian is not None and self._guardian.returncode is None

    @property
    def may_give_up_plugin(self) -> bool:
        return self._options.attention == "auto" and not self.without_plugin

    async def launch(self) -> None:
        environment = launch.environment(self._options)
        shutil.rmtree(self._folder / "plugin", ignore_errors=True)
        if self.without_plugin:
            environment.pop(plugin.VARIABLE, None)
        else:
            environment = attention.with_plugin(environment, self._folder / "plugin")
        card = await asyncio.to_thread(first_card, environment)
        arguments = launch.arguments(self._model_folder, self.socket, self._options, card)
        self.batch = launch.batch_size(arguments)
        self.weights_stamp = _stamp(sorted(self._model_folder.glob("[!.]*")))
        if card and self._may_offload and self._options.offload_folder:
            # vLLM tells stored KV apart by the model's path, not by what lies there.
            build = _stamp([Path(self._executable)])
            maker = repr((self.weights_stamp, build, self._options.dtype, self._options.extra_args))
            self.offload = Offload(self._options.offload_folder, maker, self._options.offload_bytes)
            await asyncio.to_thread(self.offload.prepare)
            spare = launch.spare_memory(self._options, card)
            size = staging.bytes_per_rank(self._options.ranks, spare, self._options.offload_bytes)
            arguments += self.offload.arguments(size)
            files = staging.SHARED_MEMORY / self.offload.staging.pattern
            environment[guardian.STAGING_VARIABLE] = str(files)
        elif self._options.offload_folder and not self.offload:
            # Nothing would sweep it, so it would outlive its documents.
            await asyncio.to_thread(erase_stores, self._options.offload_folder)
        self.socket.unlink(missing_ok=True)
        self._recent.clear()
        self._guardian = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", guardian.__file__, str(os.getpid()), self._folder),
            *(self._executable, *arguments),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._guardian.stdout is not None
        self._logging = asyncio.create_task(self._relay_log(self._guardian.stdout))

    async def stop(self) -> None:
        """End vLLM and its workers, and read their last words."""
        if self._guardian is None or self._logging is None:
            return
        with contextlib.suppress(ProcessLookupError):
            self._guardian.terminate()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._guardian.wait(), guardian.GRACE_SECONDS + 5)
        with contextlib.suppress(ProcessLookupError):  # in case the guardian itself was killed
            os.killpg(self._guardian.pid, signal.SIGKILL)
        await asyncio.wait([self._logging], timeout=2)
        self._logging.cancel()
        self._guardian = None
        if self.offload:
            await asyncio.to_thread(self.offload.clean_up)

    async def give_up_a_suspect(self, failure: str) -> bool:
        """After a failed start: what may have caused it is left out of the next. False if none."""
        suspect = self.may_give_up_plugin and failures.may_be_plugin(self._recent)
        # The plugin goes first, as giving up offloading erases what it has stored.
        if suspect and not (self.offload and failures.names_offload(failure, self._recent)):
            self.give_up_plugin(f"a start with it failed. {failure}")
            self._plugin_was_only_suspected = True
        elif offload := self.offload:
            # vLLM has no way to ask whether this card and model can offload, other than failing.
            log.warning("vLLM will run without keeping KV on disk, in case that made it fail.")
            self.offload, self._may_offload = None, False
            await asyncio.to_thread(offload.erase)
            if self._plugin_was_only_suspected:
                self.without_plugin = None
        else:
            return False
        return True

    def note_crash(self, failure: str) -> None:
        """A kernel's fault surfaces anywhere, so one crash is enough, unless its cause is known."""
        if self.may_give_up_plugin and failures.may_be_plugin(self._recent):
            self.give_up_plugin(f"vLLM failed while on it. {failure}")

    def give_up_plugin(self, reason: str) -> None:
        self.without_plugin = attention.fallback(reason)
        log.warning("vLLM will run on its own attention. %s", self.without_plugin.detail)

    def explain_exit(self) -> str:
        return failures.explain(self._recent)

    async def close(self) -> None:
        await self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _relay_log(self, output: asyncio.StreamReader) -> None:
        while not output.at_eof():
            try:
                line = (await output.readline()).decode(errors="replace").rstrip()
            except ValueError:  # an overlong line, which the reader has dropped
                continue
            if line:
                self._recent.append(line)
                log.info("%s", line)


def _stamp(files: list[Path]) -> str:
    stats = {file.name: file.stat() for file in files if file.is_file()}
    facts = [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
