"""The step loop: on a thread of its own, it takes commands, schedules, runs and records."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch
from torch import Tensor

from cagserver.engines.embedded.attention.kernels import Kernels
from cagserver.engines.embedded.cores import Cores
from cagserver.engines.embedded.decoding.sampling import SampledRow, adjust, best_tokens
from cagserver.engines.embedded.events import EventBridge
from cagserver.engines.embedded.kv import SlotPool
from cagserver.engines.embedded.runner import new_runner
from cagserver.engines.embedded.scheduling.batching import SchedulerConfig
from cagserver.engines.embedded.scheduling.prefixes import CachedPrefix, Prefixes
from cagserver.engines.embedded.scheduling.request import Request
from cagserver.engines.embedded.scheduling.scheduler import Scheduler, Work
from cagserver.engines.embedded.scheduling.snapshots import Snapshots
from cagserver.engines.embedded.step import Network, WholeNetwork
from cagserver.engines.protocol import TOP_LOGPROBS
from cagserver.errors import CagError, Unavailable

_log = logging.getLogger(__name__)


class StepLoop:
    """All state is this thread's. Other threads reach it through `call`."""

    def __init__(
        self,
        network: Network | WholeNetwork,
        kernels: Kernels,
        capacity: int,
        config: SchedulerConfig,
        snapshots: Snapshots | None,
        bridge: EventBridge,
    ) -> None:
        self.network = network
        self.pool = SlotPool(network.shape, capacity)
        self.prefixes = Prefixes(
            network.shape, capacity, snapshots, lambda: self.call(lambda: None)
        )
        self.scheduler = Scheduler(self.pool, self.prefixes, config)
        self.fault: str | None = None
        self.runner = new_runner(network, self.pool, kernels)
        self._bridge = bridge
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="cag-engine", daemon=True)
        self._thread.start()

    def call(self, command: Callable[[], None]) -> None:
        """Run a command between two steps."""
        self._commands.put(command)

    def stop(self) -> None:
        """Blocks until the step in hand has ended and the snapshots are written."""
        self.call(lambda: setattr(self, "fault", "The engine has stopped. Start the server again."))
        self._thread.join()

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                self._serve()
        except Exception as error:
            _log.exception("The engine failed")
            self.fault = f"The engine failed ({type(error).__name__}). Start the server again."
        finally:
            self._bridge.close(self.fault or "The engine has stopped.")
            self.prefixes.close()

    def _serve(self) -> None:
        device = self.network.shape.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        cores = Cores() if device.type == "cpu" and Cores.are_accounted() else None
        busy = False
        while self._obey(wait=not busy):
            busy = self._step(cores)

    def _step(self, cores: Cores | None) -> bool:
        """The work ends with this call, so that it keeps no block from being freed by the next."""
        work = self.scheduler.schedule()
        # Clients are written to while the next step runs, as until then this thread needs Python.
        if not work or self.network.shape.device.type != "cuda":
            self._bridge.flush()
        if work:
            if cores:
                cores.adapt()
            self._compute(work)
        return bool(work)

    def _obey(self, *, wait: bool) -> bool:
        with suppress(Empty):
            while self.fault is None:
                self._commands.get(block=wait)()
                wait = False
        return self.fault is None

    def _compute(self, work: list[Work]) -> None:
        spans, began = [span for _, span in work], time.perf_counter()
        try:
            logits = self.runner(spans).float()
            self._bridge.flush()  # a GPU has only just begun
            chosen = self._choose(work, logits)
        except Exception as error:
            if len(work) == 1:
                self._fail(work[0][0], error)
                return
        else:
            # A GPU is only waited for where there are logits to choose from.
            if chosen:
                rows = sum(len(span.tokens) for span in spans)
                self.scheduler.costs.note(rows, time.perf_counter() - began)
            self._record(work, chosen, logits)
            return
        # Nothing was recorded, so each can be run again alone, and only the culprit fails.
        # A probe reads its request's KV, so it goes after it.
        for item in sorted(work, key=lambda item: getattr(item[0], "is_scored", False)):
            self._compute([item])

    def _choose(self, work: list[Work], logits: Tensor) -> list[int]:
        choices = []
        row = 0
        for request, span in work:
            if isinstance(request, Request) and not request.sampler.plain:
                for at in range(span.wanted):
                    drafts = span.drafts[:at]
                    choices.append(
                        SampledRow(row + at, request.sampler, request.answer + drafts, drafts)
                    )
            row += span.wanted
        adjust(logits, choices)
        chosen = best_tokens(logits)
        if -1 in chosen:
            raise CagError("The model's numbers overflowed. Serve it in bfloat16 or float32.")
        return chosen

    def _record(self, work: list[Work], chosen: list[int], logits: Tensor) -> None:
        row = 0
        for job, span in work:
            if isinstance(job, CachedPrefix):
                self.scheduler.record_prefill(job, span)
                continue
            try:
                if job.is_scored and span.wanted:
                    values, tokens = logits[row].log_softmax(-1).topk(TOP_LOGPROBS)
                    top = zip(tokens.tolist(), values.tolist(), strict=True)
                    self.scheduler.record_scores(job, dict(top))
                else:
                    self.scheduler.record(job, span, chosen[row : row + span.wanted])
            except Exception as error:
                self._fail(job, error)
            row += span.wanted

    def _fail(self, job: Request | CachedPrefix, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            error = Unavailable("The device ran out of memory. Lower the KV budget.")
        elif not isinstance(error, CagError):
            _log.error("A step failed", exc_info=error)
            error = CagError(f"The model failed ({type(error).__name__}). See the server's log.")
        # A traceback would keep the step's tensors alive.
        error = error.with_traceback(None)
        if isinstance(job, CachedPrefix):
            self.prefixes.fail(job, error)
        else:
            self.scheduler.fail(job, error)
