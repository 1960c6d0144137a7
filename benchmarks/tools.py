"""How often a model makes the right tool calls: with our prompt, and with its template's own.

    python benchmarks/tools.py OUT.jsonl --model HuggingFaceTB/SmolLM3-3B

Both run on one engine, which CAG_* variables set up as for `cag serve`, each on a warm prefix.
The cases in tool-cases.jsonl are model-written and model-labelled. Replies are added to OUT as they
come, and a second run goes on from there.
"""

import argparse
import asyncio
import json
import tempfile
from os.path import commonprefix
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from cagserver.answer.compose import Prompt
from cagserver.answer.generation import generate
from cagserver.app.choice import Choice
from cagserver.app.kv_dtype import KvDtype
from cagserver.app.startup import start_runtime
from cagserver.corpus.runtime import Runtime
from cagserver.documents.corpus import Document
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.prompt import DEFAULT_INSTRUCTIONS, Message, system_text
from cagserver.prompt.tools import Tool, Toolset
from cagserver.settings import load_settings
from cagserver.state import State
from cagserver.tasks.progress import Progress

HERE = Path(__file__).parent
DOCUMENT = HERE.parent / "kb/customer-support.txt"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def function(name: str, description: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return {"name": name, "description": description, "parameters": parameters}


FUNCTIONS = [
    function("get_order", "Look up an order's items, status and dates.", order_id=NUMBER),
    function("cancel_order", "Cancel an order that has not shipped.", order_id=NUMBER),
    function("check_stock", "Count the units of a product in stock.", sku=TEXT),
    function(
        "open_ticket",
        "Open a support ticket.",
        summary=TEXT,
        priority=TEXT | {"enum": ["normal", "urgent"]},
    ),
]
TOOLS = Toolset(tuple(Tool.of(**each) for each in FUNCTIONS))


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def is_right(row: dict) -> bool:
    """The same calls in any order. A ticket's summary may be any text, and is labelled `true`."""

    def comparable(call: dict) -> str:
        arguments = {
            name: bool(value) if name == "summary" and isinstance(value, str) else value
            for name, value in call["arguments"].items()
        }
        return json.dumps([call["name"], arguments], sort_keys=True)

    return sorted(map(comparable, row["made"])) == sorted(map(comparable, row["calls"]))


def placements(choice: Choice, questions: list[str]) -> dict[str, tuple[Prefix, list[list[int]]]]:
    """Each one's prefix, and the suffix of each question."""
    system = system_text(DEFAULT_INSTRUCTIONS, [Document(DOCUMENT.name, DOCUMENT.read_text())])
    ours = [choice.template.suffix([Message("user", each)], tools=TOOLS) for each in questions]
    tokenizer = AutoTokenizer.from_pretrained(choice.folder)
    whole = [
        tokenizer.apply_chat_template(
            [{"role": "system", "content": system}, {"role": "user", "content": question}],
            tools=[{"type": "function", "function": each} for each in FUNCTIONS],
            add_generation_prompt=True,
            enable_thinking=False,
        )["input_ids"]
        for question in questions
    ]
    shared = tuple(commonprefix(whole))
    return {
        "ours": (Prefix("ours", choice.template.prefix(system)), ours),
        "template's": (Prefix("template's", shared), [ids[len(shared) :] for ids in whole]),
    }


async def reply(runtime: Runtime, prefix: Prefix, suffix: list[int], max_tokens: int) -> dict:
    prompt = Prompt("full", prefix, suffix, Sampling(max_tokens), (), tools=TOOLS)
    output = generate(runtime.engine, runtime.template, prompt, lambda text: False)
    *deltas, finish = [event async for event in output]
    calls = [delta.call for delta in deltas if delta.call]
    return {
        "made": [{"name": each.name, "arguments": json.loads(each.arguments)} for each in calls],
        "text": "".join(delta.text for delta in deltas),
        "finish": finish.reason,
        "cached_tokens": finish.cached_tokens,
        "prefix_tokens": len(prefix.token_ids),
    }


async def run(arguments: argparse.Namespace, folder: Path) -> None:
    flags = {"model": arguments.model, "state_dir": folder, "embedder": "off", "kv_disk_bytes": 0}
    settings, cases = load_settings(flags), read_lines(HERE / "tool-cases.jsonl")
    choice = Choice.make(settings)
    if choice.template.call_syntax is None:
        raise SystemExit(f"{choice.model} has no format for tools that this server knows.")
    done = {(row["placement"], row["question"]) for row in read_lines(arguments.out)}
    runtime, _ = await start_runtime(choice, KvDtype(), settings, State(folder), Progress())
    try:
        for name, (prefix, suffixes) in placements(choice, [c["question"] for c in cases]).items():
            await runtime.engine.warm(prefix)
            for case, suffix in [*zip(cases, suffixes, strict=True)][:: arguments.every]:
                if (name, case["question"]) not in done:
                    row = case | await reply(runtime, prefix, suffix, arguments.max_tokens)
                    with arguments.out.open("a", encoding="utf-8") as file:
                        print(json.dumps(row | {"placement": name}), file=file)
    finally:
        await runtime.engine.close()


def report(rows: list[dict]) -> None:
    print("| Placement | Right | Where a call is right | Where none is | Least cached | Prefix |")
    print("|---|---|---|---|---|---|")
    for name in dict.fromkeys(row["placement"] for row in rows):
        own = [row for row in rows if row["placement"] == name]
        groups = (own, [r for r in own if r["calls"]], [r for r in own if not r["calls"]])
        shares = " | ".join(f"{sum(map(is_right, group))} of {len(group)}" for group in groups)
        cached = min(row["cached_tokens"] for row in own)
        print(f"| {name} | {shares} | {cached} | {own[0]['prefix_tokens']} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--every", type=int, default=1, help="Take only every nth case.")
    arguments = parser.parse_args()
    arguments.out.touch()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(arguments, Path(folder)))
    report(read_lines(arguments.out))


if __name__ == "__main__":
    main()
