"""`cag status` and `cag reload`."""

import time
from collections import Counter
from datetime import timedelta
from typing import Annotated, Any

import typer

from cagserver.api.client import Client, Refused
from cagserver.cli.options import AsJson, Config, StateDir, TenantName, Url
from cagserver.cli.output import (
    attention_in_words,
    counted,
    grounding_in_words,
    say,
    show_json,
    show_table,
)

_MOST_SHOWN = 12
_HUNG_UP = 499
_WEIGHTS = {
    "model": "as in the checkpoint",
    "int8": 'int8, rounded for speed; weight_dtype = "model" keeps them as they are',
}
_CAUSES = {
    "start": "at the start",
    "watcher": "automatically",
    "reload": "by a reload",
    "sync": "by a sync or an upload",
    "settings": "by new settings",
    "ocr": "by OCR",
    "retry": "by a retry",
}


def status(
    as_json: AsJson = False, url: Url = None, config: Config = None, state_dir: StateDir = None
) -> None:
    """Show whether the server is warm, what it saves and what is wrong.

    Exits 1 unless it is ready.
    """
    client = Client(url, config, state_dir)
    found = client.admin("status")
    if as_json:
        show_json(found)
    else:
        _show_status(found, client.url)
    raise typer.Exit(not found["ready"])


def _show_status(found: dict[str, Any], url: str) -> None:
    uptime = timedelta(seconds=int(found["uptime_seconds"]))
    state = "ready" if found["ready"] else "NOT READY"
    if down := sum(tenant["is_down"] for tenant in found["tenants"]):
        state += f", {counted(down, 'tenant')} DOWN"
    say(f"cagserver {found['version']} at {url}: {state}, up {uptime}")
    if step := found["step"]:
        share = f" ({step['done'] / step['total']:.0%})" if step["total"] else ""
        say(f"Now        {step['label']}{share}")
    if engine := found["engine"]:
        say(f"Model      {engine['model']} on {engine['name']}, window {engine['window']:,}")
        say(f"Attention  {attention_in_words(found['attention'], engine['attention_detail'])}")
        if grounding := found.get("grounding"):
            say(f"Grounding  {grounding_in_words(**grounding)}")
        if weights := engine["weight_dtype"]:
            say(f"Weights    {_WEIGHTS[weights]}")
        held = f"{engine['kv_resident']:,} of {engine['kv_capacity']:,} tokens hold corpora"
        why = engine["kv_dtype_reason"]
        say(f"KV         {held}" + (why and f", in {engine['kv_dtype']}, {why}"))
        store = found["store"]
        say(f"Store      {store['name']}, {'FAILING' if store['fault'] else 'ok'}\n")
    _show_tenants(found)
    for problem, line in zip(found["problems"][:_MOST_SHOWN], found["warnings"], strict=False):
        say(f"{problem['severity']}: {line}")
    if rest := found["problems"][_MOST_SHOWN:]:
        say(f"and {len(rest)} more; --json has them all")


def _show_tenants(found: dict[str, Any]) -> None:
    refused = Counter[str]()
    for each in found["refusals"]:
        refused[each["tenant"]] += each["count"] if each["status"] != _HUNG_UP else 0
    tenants = sorted(found["tenants"], key=lambda each: (not each["is_down"], not each["warnings"]))
    shown = tenants[:_MOST_SHOWN]
    headers = ["Tenant", "Corpus", ">Files", ">Tokens", "Mode", ">Warm", ">Answers", ">Hits"]
    rows = ([*_tenant_row(tenant), refused[tenant["name"]]] for tenant in shown)
    show_table([*headers, ">Busy", ">Refused"], rows)
    if len(tenants) > len(shown):
        say(f"and {len(tenants) - len(shown)} more; --json has them all")
    say()
    for tenant in shown:
        name = tenant["name"]
        colds = ", ".join(f"{count} {cause}" for cause, count in tenant["cold_starts"].items())
        if tenant["reason"] and (len(shown) <= 4 or tenant["mode"] != "full"):
            say(f"{name}: {tenant['reason']}{colds and f'; prefills: {colds}'}")
        if tenant["changed_at"] and len(shown) <= 4:
            say(f"{name}: last change {_ago(tenant['changed_at'])}")
        for source in tenant["syncs"]:
            at = source["synced_at"]
            say(f"{name}: {source['source']}, {f'synced {_ago(at)}' if at else 'not yet synced'}")


def _ago(at: float) -> str:
    return f"{timedelta(seconds=max(0, int(time.time() - at)))} ago"


def hit_share(requests: dict[str, int], *layers: str) -> str:
    total = sum(requests.values())
    return f"{sum(requests[layer] for layer in layers) / total:.0%}" if total else "-"


def _tenant_row(tenant: dict[str, Any]) -> list[object]:
    return [
        tenant["name"],
        (tenant["corpus"] or "none")[:8],
        tenant["files"].get("loaded", 0),
        tenant["tokens"],
        tenant["mode"],
        "-" if tenant["warm"] is None else f"{tenant['warm_share']:.0%}",
        sum(tenant["requests"].values()),
        hit_share(tenant["requests"], "exact", "semantic", "coalesced"),
        tenant["running"] + tenant["waiting"],
    ]


def reload(
    tenant: TenantName = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Prefill again, reusing no KV.")] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Take what each URL shows, even if it looks like an outage."),
    ] = False,
    adopt_records: Annotated[
        bool,
        typer.Option(
            "--adopt-records",
            help="With --tenant: give it the records that `cag status` warns of under its name.",
        ),
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Sync and read the documents, tenants and keys again, and return once they are live.

    Exits 1 if the reload or a sync failed, or if a document could not be read.
    """
    show = show_json if as_json else _show_reload
    body = {"tenant": tenant, "fresh": fresh, "force": force, "adopt_records": adopt_records}
    try:
        report = Client(url, config, state_dir).admin("reload", body)
    except Refused as refusal:
        if "tenants" in refusal.body:
            show(refusal.body)
        raise
    show(report)
    raise typer.Exit(any(each["failed"] for each in report["tenants"]))


def _show_reload(report: dict[str, Any]) -> None:
    for tenant in report["tenants"]:
        changes = _lines_of(tenant)
        if tenant["corpus"] is None:
            say(f"{tenant['name']}: not served")
        else:
            outcome = counted(len(changes), "change") if changes else "unchanged"
            say(
                f"{tenant['name']}: {outcome}; corpus {tenant['corpus']}, {tenant['mode']} mode, "
                f"{tenant['tokens']:,} tokens, {tenant['prefilled_tokens']:,} prefilled"
            )
        for line in changes:
            say(f"  {line}")
        if not changes and (last := tenant["earlier_change"]) and last["cause"] != "start":
            _show_earlier(last)
        new = {file["path"] for file in tenant["newly_failed"]}
        for file in tenant["failed"]:
            if file["path"] not in new:
                say(f"  failed   {file['path']}: {file['reason']} (as before)")


def _show_earlier(change: dict[str, Any]) -> None:
    say(f"  last change {_ago(change['at'])}, {_CAUSES[change['cause']]}:")
    lines = _lines_of(change)
    if rest := sum(change["counts"].values()) - len(lines):
        lines.append(f"and {rest} more")
    for line in lines or [change["error"] or "the documents load again"]:
        say(f"    {line}")


def _lines_of(change: dict[str, Any]) -> list[str]:
    lines = [f"failed   {file['path']}: {file['reason']}" for file in change["newly_failed"]]
    kinds = ("added", "changed", "removed")
    return lines + [f"{kind:<8} {path}" for kind in kinds for path in change[kind]]
