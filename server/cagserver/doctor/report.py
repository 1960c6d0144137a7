"""What the doctor found, as text that is safe to paste into a bug."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import SecretStr

from cagserver import __version__
from cagserver.settings import Settings

Verdict = Literal["ok", "warn", "FAIL", "skip"]

_HIDDEN = "***"
_SHOWN_SETTINGS = (
    *("engine", "dtype", "weight_dtype", "device", "attention", "drafts"),
    *("kv_dtype", "kv_bytes", "kv_disk_bytes", "vllm_memory_share"),
)
_SECRET_NAME = re.compile(r"(key|token|secret|password)$", re.IGNORECASE)
_SHORTEST_SECRET = 4


class Finding(NamedTuple):
    verdict: Verdict
    name: str
    text: str
    """What was seen and, unless that is fine, the fix. Never a document's name or text."""


class Report:
    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        """`tell` keeps the operator posted meanwhile."""
        self.findings: list[Finding] = []
        self._settings = settings
        self._tell = tell
        self._secrets = sorted(_secrets(settings), key=len, reverse=True)

    @property
    def has_failed(self) -> bool:
        return any(finding.verdict == "FAIL" for finding in self.findings)

    def add(self, *findings: Finding) -> None:
        self.findings += findings
        for finding in findings:
            self.tell(f"{finding.name}: {finding.verdict}")

    def fail(self, name: str, text: str) -> None:
        self.add(Finding("FAIL", name, text))

    def tell(self, text: str) -> None:
        self._tell(self._redact(text))

    def text(self) -> str:
        failed = [finding.name for finding in self.findings if finding.verdict == "FAIL"]
        warned = [finding.name for finding in self.findings if finding.verdict == "warn"]
        outcome = f"FAILED: {', '.join(failed)}." if failed else "PASSED."
        lines = [
            f"cagserver {__version__}, Python {platform.python_version()}, {platform.platform()}",
            f"Packages: {', '.join(_packages())}",
            f"Settings: {', '.join(_changed(self._settings)) or 'the defaults'}",
            "",
            *(f"{verdict:<5} {name:<10} {text}" for verdict, name, text in self.findings),
            "",
            outcome + (f" Warnings: {', '.join(warned)}." if warned else ""),
        ]
        return self._redact("\n".join(lines))

    def _redact(self, text: str) -> str:
        """A finding may quote vLLM's log, which repeats its arguments."""
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        text = re.sub(r"://[^/\s]*@", f"://{_HIDDEN}@", text)
        return text.replace(f"{Path.home()}/", "~/")


def _packages() -> Iterator[str]:
    for name in ("torch", "transformers", "triton", "vllm"):
        with suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"


def _changed(settings: Settings) -> Iterator[str]:
    for name in _SHOWN_SETTINGS:
        if name in settings.model_fields_set:
            yield f"{name} = {json.dumps(getattr(settings, name))}"
    if settings.vllm_args:
        # Any JSON, address or path among them may hold a secret that has no telling name.
        parts = (part for argument in settings.vllm_args for part in argument.split("=", 1))
        shown = (part if re.fullmatch(r"[\w.-]+", part) else _HIDDEN for part in parts)
        yield f"vllm_args = {' '.join(shown)}"


def _secrets(settings: Settings) -> set[str]:
    found = {value.get_secret_value() for _, value in settings if isinstance(value, SecretStr)}
    found |= {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    flag = ""
    for argument in settings.vllm_args:
        value = argument
        if argument.startswith("--"):
            flag, _, value = argument.partition("=")
        if _SECRET_NAME.search(flag):
            found.add(value)
    return {secret for secret in found if len(secret) >= _SHORTEST_SECRET}
