"""The doctor's checks in their order. Each runs only if what it builds on has passed."""

from collections.abc import Callable
from typing import Any

from cagserver.app.check import assess
from cagserver.app.choice import Choice
from cagserver.doctor.comparison import Load, Measurement, Workload, compare, measure
from cagserver.doctor.machine import check_machine
from cagserver.doctor.model import check_documents, check_model
from cagserver.doctor.report import Finding, Report
from cagserver.doctor.scratch import ScratchServer, scratch_server
from cagserver.doctor.serving import ServingChecks, check_attention
from cagserver.errors import CagError
from cagserver.settings import Settings

_NEEDED_TO_START = ("card", "memory", "model")
"""With these failing, a start is hopeless, or could harm a server that is running."""


def examine(settings: Settings, report: Report, load: Load | None) -> None:
    """Without a `load`, the two kinds of attention are not compared."""
    report.tell("Reading the model's configuration and the documents")
    try:
        choice = Choice.make(settings)
        report.add(*check_machine(choice, settings))
        checked, kv_dtype = assess(settings, choice)
    except CagError as error:
        return report.fail("model", str(error))
    report.add(check_model(choice, checked), check_documents(checked))
    if any(f.verdict == "FAIL" and f.name in _NEEDED_TO_START for f in report.findings):
        return report.add(Finding("skip", "start", "Fix what failed above first."))
    changes = {"engine": choice.engine, "model": choice.model}
    if choice.engine == "vllm" and not settings.vllm_url:
        # The operator's corpus decides this, and not the small one that stands in for it.
        changes["kv_dtype"] = "fp8" if kv_dtype.arguments else "model"
    Examination(settings, choice, changes, report).run(load)


class Examination:
    def __init__(
        self, settings: Settings, choice: Choice, changes: dict[str, str], report: Report
    ) -> None:
        self._settings = settings
        self._choice = choice
        self._changes = changes
        self._report = report
        self._measured: dict[str, Measurement] = {}

    def run(self, load: Load | None) -> None:
        workload = None
        with scratch_server(self._settings, **self._changes) as server:
            self._report.tell(f"Starting a server, which can take minutes. Log: {server.log}")
            checks = ServingChecks(server, self._report.tell)
            for check in (checks.start, checks.warmth, checks.answer, checks.repeat, checks.reload):
                if not self._passes(check, server):
                    return
            status = server.status()
            self._report.add(check_attention(status))
            if not (obstacle := self._why_not_compare(status, load)):
                room = min(status["engine"]["window"], status["engine"]["kv_capacity"])
                workload = Workload.make(self._choice, load or Load(), room)
                self._measure(server, workload, status["attention"], server.reload)
            has_stopped = self._passes(checks.stop, server)
        if obstacle:
            self._report.add(Finding("skip", "comparison", obstacle))
        elif workload and self._measured and has_stopped:
            self._compare(workload)

    def _why_not_compare(self, status: Any, load: Load | None) -> str | None:
        if self._choice.engine != "vllm":
            return "The embedded engine has only shared attention."
        if self._settings.vllm_url:
            return "An attached vLLM is not ours to restart or to load."
        if status["attention"] == "stock" and self._settings.attention != "stock":
            return "Shared attention does not run here."
        return None if load else "It was not asked for."

    def _compare(self, workload: Workload) -> None:
        other = "stock" if "shared" in self._measured else "shared"
        with scratch_server(self._settings, **self._changes, attention=other) as server:
            self._report.tell(f"Starting again, with {other} attention. Log: {server.log}")
            self._measure(server, workload, other, lambda: server.start(self._report.tell))
        if other in self._measured:
            shared, stock = self._measured["shared"], self._measured["stock"]
            self._report.add(*compare(shared, stock, list(workload.facts.values())))

    def _measure(
        self, server: ScratchServer, workload: Workload, kind: str, publish: Callable[[], object]
    ) -> None:
        try:
            server.replace_documents({"lockers.md": workload.document})
            publish()
            self._report.tell(f"Measuring {kind} attention")
            measurement = measure(server, workload)
            # A vLLM that crashed meanwhile may have been restarted on the other kind.
            if (status := server.status())["attention"] != kind:
                raise CagError(check_attention(status).text)
            self._measured[kind] = measurement
        except CagError as error:
            self._show_log(server)
            if kind == "shared" and self._settings.attention == "stock":
                text = f'Keep attention = "stock", as shared attention does not run. {error}'
                self._report.add(Finding("warn", "comparison", text))
            else:
                self._report.fail("comparison", f"With {kind} attention: {error}")

    def _passes(self, check: Callable[[], str], server: ScratchServer) -> bool:
        try:
            self._report.add(Finding("ok", check.__name__, check()))
        except CagError as error:
            self._show_log(server)
            fp8 = check.__name__ == "start" and self._changes.get("kv_dtype") == "fp8"
            hint = ' KV was in fp8; kv_dtype = "model" does without.' if fp8 else ""
            self._report.fail(check.__name__, f"{error}{hint}")
            return False
        return True

    def _show_log(self, server: ScratchServer) -> None:
        self._report.tell("\n  ".join(["The end of the server's log:", *server.log_tail()]))
