"""`cag ask`."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from cagserver.api.client import Client, Refused, Reply, fetch_reply
from cagserver.cli.options import AsJson, Config, StateDir, Url
from cagserver.cli.output import complain, inert, say, show_json
from cagserver.errors import CagError


def ask(
    question: Annotated[
        list[str] | None, typer.Argument(help="Without one, standard input or a conversation.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not take a cached answer.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The answer's limit.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Ask a running server. The key, if it needs one, is CAG_API_KEY.

    The answer goes to standard output, and its sources to standard error. A "-" in the question
    stands for standard input.
    """
    client = Client(url, config, state_dir)
    history: list[dict[str, str]] = []

    def turn(text: str) -> None:
        messages = [*history, {"role": "user", "content": text}]
        body, control = {"messages": messages, "max_tokens": max_tokens}, "no-cache" * fresh
        if as_json:
            reply = fetch_reply(client, body, control)
            show_json(asdict(reply))
        else:
            reply = fetch_reply(client, body, control, lambda piece: say(piece, end=""))
            say()
            print(inert(_footer(reply)), file=sys.stderr)
        history[:] = [*messages, {"role": "assistant", "content": reply.answer}]

    if question or not sys.stdin.isatty():
        turn(_question_from(question or ["-"]))
    else:
        _converse(turn, history)


def _question_from(words: list[str]) -> str:
    try:
        text = " ".join(sys.stdin.read() if word == "-" else word for word in words)
        text = text.encode().decode("utf-8-sig").strip()  # fails on bytes that Python let through
    except UnicodeError:
        raise CagError("The question is not UTF-8 text. Convert it, such as with iconv.") from None
    if not text:
        raise CagError("There is no question. Give one as an argument or on standard input.")
    return text


def _converse(turn: Callable[[str], None], history: list[dict[str, str]]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() its line editing)
    say("Ask about the documents. /new starts over, Ctrl-C stops an answer, Ctrl-D leaves.")
    while True:
        try:
            text = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            return say()
        try:
            if text == "/new":
                history.clear()
            elif text:
                turn(text)
        except KeyboardInterrupt:
            say("\n(stopped)")
        except Refused as error:
            complain(str(error))


def _footer(reply: Reply) -> str:
    lines = [f"  Source: {place}" for place in dict.fromkeys(map(_place, reply.cag["sources"]))]
    cut = ", cut at the length limit" if reply.finish_reason == "length" else ""
    served = "{verdict}, {cache}, {mode} mode".format_map(reply.cag)
    lines.append(f"  {served}, {reply.seconds:.2f} s{cut}")
    return "\n".join(lines)


def _place(source: dict[str, Any]) -> str:
    """A public key is told no path."""
    name, page = source["path"] or source["title"], source["page"] and f"page {source['page']}"
    return ", ".join(dict.fromkeys(filter(None, [name, source["heading"], page, source["url"]])))
