"""What MCP costs: a cached `ask` beside a chat hit, the first use, and the agent's tokens.

python benchmarks/mcp_calls.py [--calls N]
"""

import argparse
import asyncio
import http.client
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
from caches import KEY, QUESTION, QUIET
from launching import TINY_MODEL, Cag, cag, timed
from mcp import Client, StdioServerParameters
from tokenizers import Tokenizer

OLD, NEW = "2025-11-25", "2026-07-28"
ASK = {"name": "ask", "arguments": {"question": QUESTION}}
ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": NEW,
    "io.modelcontextprotocol/clientCapabilities": {},
}


def sender(
    connection: http.client.HTTPConnection, path: str, body: Any, headers: dict[str, str]
) -> Callable[[], tuple[str | None, bytes]]:
    """It gives how the request was served, and the reply."""
    headers = headers | {"Authorization": f"Bearer {KEY}", "Accept": "application/json"}
    headers["Content-Type"], payload = "application/json", json.dumps(body).encode()

    def send() -> tuple[str | None, bytes]:
        connection.request("POST", path, payload, headers)
        response = connection.getresponse()
        return response.getheader("X-Cag-Cache"), response.read()

    return send


def message(method: str, params: Any) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def over_http(server: Cag, connection: http.client.HTTPConnection, calls: int) -> None:
    routing = {"MCP-Protocol-Version": NEW, "Mcp-Method": "tools/call", "Mcp-Name": "ask"}
    requests = {
        "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": QUESTION}]}, {}),
        f"MCP {NEW}": ("/mcp", message("tools/call", ASK | {"_meta": ENVELOPE}), routing),
        f"MCP {OLD}": ("/mcp", message("tools/call", ASK), {"MCP-Protocol-Version": OLD}),
    }
    process = psutil.Process(server.process.pid)
    for name, request in requests.items():
        send = sender(connection, *request)
        assert send()[0] == "exact"
        before = sum(process.cpu_times()[:2])
        times = sorted(1000 * timed(send) for _ in range(calls))
        cpu = 1000 * (sum(process.cpu_times()[:2]) - before) / calls
        print(
            f"{name:<16}median {statistics.median(times):.2f} ms, 99th percentile "
            f"{times[calls * 99 // 100]:.2f} ms, the server's CPU {cpu:.2f} ms"
        )


def first_use(server: Cag, connection: http.client.HTTPConnection) -> None:
    listing = sender(connection, "/mcp", message("tools/list", {}), {})
    before, seconds = server.resident_mb(), timed(listing)
    print(f"The first request takes {seconds:.2f} s and {server.resident_mb() - before:.0f} MB")
    tools = json.loads(listing()[1])["result"]["tools"]
    shown = [
        {name: tool[name] for name in ("name", "description", "inputSchema")} for tool in tools
    ]
    result = json.loads(sender(connection, "/mcp", message("tools/call", ASK), {})()[1])["result"]
    texts = {
        "The tools' names, descriptions and arguments": json.dumps(shown, separators=(",", ":")),
        "An answer's result": result["content"][0]["text"],
        "  of which the answer": result["structuredContent"]["answer"],
    }
    tokenizer = Tokenizer.from_pretrained(TINY_MODEL)
    for name, text in texts.items():
        print(f"{name}: {len(tokenizer.encode(text))} tokens")


async def over_stdio(server: Cag, calls: int) -> None:
    arguments = ["-m", "cagserver", "mcp", "--url", server.client.url]
    env = os.environ | {"CAG_API_KEY": KEY}
    began = time.perf_counter()
    async with Client(
        StdioServerParameters(command=sys.executable, args=arguments, env=env)
    ) as mcp:
        print(f"cag mcp greets its host after {time.perf_counter() - began:.2f} s")
        times = []
        for _ in range(calls):
            began = time.perf_counter()
            assert not (await mcp.call_tool(**ASK)).is_error
            times.append(1000 * (time.perf_counter() - began))
    print(f"Through cag mcp and the SDK's client: median {statistics.median(times):.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    calls = parser.parse_args().calls
    with (
        tempfile.TemporaryDirectory() as folder,
        cag(Path(folder), **QUIET) as server,
        closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection,
    ):
        server.ask(QUESTION, "")
        first_use(server, connection)
        over_http(server, connection, calls)
        asyncio.run(over_stdio(server, max(1, calls // 10)))
        assert server.tenant()["counts"]["generations"] == 1, "some requests were not hits"
