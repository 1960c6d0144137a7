"""Speaks vLLM's protocol with no model, so that only our own time and faults show.

It counts up to `max_tokens`. With --quote it repeats the sentence that the soak asks for.
"""

import asyncio
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from aiohttp import web
from tokenizers import Tokenizer

WINDOW = 131_072
TOKEN_SECONDS = 0.01


def command(folder: Path, port: int, *flags: str) -> list[object]:
    return [sys.executable, __file__, folder, port, *flags]


def serve(folder: Path, port: int, quotes: bool) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    labels = 'block_size="64",kv_cache_size_tokens="4000000",enable_prefix_caching="True"'
    pages = {
        "health": "",
        "version": '{"version": "mock"}',
        "v1/models": json.dumps({"data": [{"id": str(folder), "max_model_len": WINDOW}]}),
        "metrics": f'vllm:cache_config_info{{{labels},engine="0"}} 1\n'
        f"process_start_time_seconds {time.time()}\n",
    }

    async def page(request: web.Request) -> web.Response:
        return web.Response(text=pages[request.match_info["name"]])

    async def tokenize(request: web.Request) -> web.Response:
        return web.json_response({"tokens": tokenizer.encode((await request.json())["prompt"]).ids})

    async def complete(request: web.Request) -> web.StreamResponse:
        data = await request.read()
        if b"return_token_ids" in data[-200:]:
            echo = {"prompt_token_ids": json.loads(data)["prompt"]}
            return web.json_response({"choices": [echo]})
        # The ids are counted, not parsed: the mock's own time would only add noise.
        ids, _, rest = data.partition(b"],")
        fields = json.loads(b"{" + rest)
        limit = fields["max_tokens"]
        pieces = [f" {index}" for index in range(limit)]
        if quotes:
            words = quoted(tokenizer.decode(json.loads(data)["prompt"]))
            pieces = [*words, *(pieces if "logit_bias" in fields else ())][:limit]
        return await stream(request, pieces, ids.count(b",") + 1, fields)

    app = web.Application(client_max_size=2**24)
    app.add_routes([web.get("/{name:.*}", page), web.post("/tokenize", tokenize)])
    app.add_routes([web.post("/v1/completions", complete)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, handler_cancellation=True)


def quoted(prompt: str) -> list[str]:
    """For a question on the locker, also its ticket, which shows whose answer this is."""
    ticket, subject = [("", ""), *re.findall(r"(Ticket \d+): what is the (\w+)", prompt)][-1]
    sentences = dict.fromkeys(re.findall(rf"The {subject} code is \d+\.", prompt))
    text = " ".join(sentences) or "The documents do not say."
    return re.findall(r"\s*\S+", f"{text} {ticket}." if subject == "locker" else text)


async def stream(
    request: web.Request, pieces: list[str], prompt_tokens: int, fields: dict[str, Any]
) -> web.StreamResponse:
    response, is_cut = web.StreamResponse(), len(pieces) == fields["max_tokens"]
    await response.prepare(request)
    for number, text in enumerate(pieces, 1):
        reason = ("length" if is_cut else "stop") if number == len(pieces) else None
        choice: dict[str, Any] = {"text": text, "finish_reason": reason}
        if "logprobs" in fields:
            choice["logprobs"] = {"top_logprobs": [{"token_id:0": 0.0}]}
        await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        await asyncio.sleep(TOKEN_SECONDS)
    usage: dict[str, Any] = {"prompt_tokens": prompt_tokens, "completion_tokens": len(pieces)}
    usage["prompt_tokens_details"] = {"cached_tokens": (prompt_tokens - 1) // 64 * 64}
    await response.write(f"data: {json.dumps({'usage': usage})}\n\ndata: [DONE]\n\n".encode())
    return response


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), "--quote" in sys.argv)
