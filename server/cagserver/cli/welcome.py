"""What `cag serve` shows while it starts, and once it is ready."""

import asyncio
import json
import logging
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, SpinnerColumn, TaskProgressColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from cagserver.app.service import Service
from cagserver.app.status import TenantStatus, describe
from cagserver.cli.output import attention_in_words, counted, grounding_in_words, say
from cagserver.models.files import is_test_size
from cagserver.tasks.progress import Progress

log = logging.getLogger(__name__)

_MOST_TENANTS_SHOWN = 8


@asynccontextmanager
async def show_progress(progress: Progress) -> AsyncIterator[None]:
    task = asyncio.create_task(_bars(progress) if sys.stderr.isatty() else _lines(progress))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _bars(progress: Progress) -> None:
    columns = (SpinnerColumn(), "{task.description}", BarColumn(), TaskProgressColumn())
    while True:
        await asyncio.sleep(0.1)
        # The hub draws its own bars for a download.
        if (step := progress.current) is None or step.label.startswith("Fetching"):
            continue
        with Bars(
            *columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True
        ) as bars:
            bar = bars.add_task(escape(step.label), total=None)
            while progress.current is step:
                bars.update(bar, completed=step.done, total=step.total or None)
                await asyncio.sleep(0.1)


async def _lines(progress: Progress) -> None:
    while True:
        await asyncio.sleep(5)
        if (step := progress.current) and step.done:
            log.info("%s: %d%%", step.label, 100 * step.done // step.total)


def show_welcome(service: Service, url: str) -> None:
    status = describe(service)
    assert status.engine and status.store
    if service.settings.log_format == "json":
        fields = {"url": url, "model": status.engine.model, "attention": status.attention}
        dtypes = {"kv_dtype": status.engine.kv_dtype, "weight_dtype": status.engine.weight_dtype}
        log.info("ready", extra={"fields": fields | dtypes})
        return
    keyed = not service.tenants.need_no_key
    size = ", a test-size model" if is_test_size(status.engine.model) else ""
    rows = [("Model", f"{status.engine.model}{size}, on the {status.engine.name} engine")]
    rows.append(("Attention", attention_in_words(status.attention, status.engine.attention_detail)))
    if status.grounding:
        rows.append(("Grounding", grounding_in_words(**vars(status.grounding))))
    if status.engine.kv_dtype_reason:
        rows.append(("KV", f"{status.engine.kv_dtype}, {status.engine.kv_dtype_reason}"))
    for tenant in status.tenants[:_MOST_TENANTS_SHOWN]:
        rows.append((tenant.name if service.settings.tenants else "Documents", _summary(tenant)))
    if len(status.tenants) > _MOST_TENANTS_SHOWN:
        rows.append(("", f"and {len(status.tenants) - _MOST_TENANTS_SHOWN} more: `cag status`"))
    rows += [("Chat", url), ("API", f"{url}/v1{'' if keyed else ' (no key, this machine only)'}")]
    rows.append(("MCP", f"{url}/mcp"))
    if not service.settings.admin_key:
        rows.append(("Admin key", str(service.state.admin_key_file)))
    rows += [("Warning", warning) for warning in status.warnings[:10]]
    width = max(len(label) for label, _ in rows)
    say(f"\ncagserver {status.version} is {'ready' if status.ready else 'up, but not warm'}.\n")
    for label, text in rows:
        say(f"  {label:<{width}}  {text}")
    body = {"messages": [{"role": "user", "content": "What are these documents about?"}]}
    key = ' -H "Authorization: Bearer $CAG_API_KEY"' if keyed else ""
    say(f"\n  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\")
    say(f"    -d {shlex.quote(json.dumps(body))}\n")


def _summary(tenant: TenantStatus) -> str:
    if tenant.mode is None:
        return "not served"
    warmth = {True: "warm", False: "cold", None: tenant.reason}[tenant.warm]
    documents = counted(tenant.files["loaded"], "document")
    return f"{documents}, {tenant.tokens:,} tokens, {tenant.mode} mode ({warmth})"
