"""The server's side of the attention plugin: handing it to vLLM, and learning what really runs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import cagserver
from cagserver.engines.protocol import Attention
from cagserver.engines.vllm import plugin
from cagserver.engines.vllm.plugin import reports

Reports = Mapping[str, str]
"""Each state that a process of vLLM is in, with its reasons."""


def with_plugin(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Installs this package alone into a new folder, for a vLLM in whatever environment."""
    record = folder / f"cagserver-{cagserver.__version__}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: cagserver\nVersion: {cagserver.__version__}\n")
    entry = f"[vllm.general_plugins]\n{plugin.NAME} = {plugin.__name__}:register\n"
    (record / "entry_points.txt").write_text(entry)
    (folder / "cagserver").symlink_to(Path(cagserver.__file__).parent)
    added = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(folder), environment.get("PYTHONPATH")))),
        plugin.VARIABLE: "plain" if environment.get(plugin.VARIABLE) == "plain" else "shared",
        reports.FOLDER_VARIABLE: str(folder / "reports"),
    }
    if "VLLM_PLUGINS" in environment:
        added["VLLM_PLUGINS"] = f"{environment['VLLM_PLUGINS']},{plugin.NAME}"
    return {**environment, **added}


def read_reports(samples: Iterable[Mapping[str, str]]) -> Reports:
    reasons: dict[str, set[str]] = {}
    for labels in samples:
        reasons.setdefault(labels["state"], set()).add(labels.get("reason", ""))
    return {state: "; ".join(sorted(texts)) for state, texts in reasons.items()}


def in_use(found: Reports, *, attached: bool) -> Attention:
    if "failed" in found:
        return fallback(found["failed"])
    if "shared" in found:
        some = found.get("stock")
        return Attention("shared", f"Some layers keep vLLM's own, as {some}." if some else "")
    if reason := found.get("stock") or found.get("loaded"):
        return Attention("stock", f"Shared attention is off, as {reason}.")
    if attached:
        return Attention(
            "stock",
            "For shared attention, install cagserver beside this vLLM with "
            f"`pip install --no-deps`, and start it with {plugin.VARIABLE}=shared.",
        )
    return fallback("vLLM did not load our plugin")


def fallback(reason: str) -> Attention:
    return Attention("stock", f"Shared attention is off, as {reason.rstrip('.')}.", True)
