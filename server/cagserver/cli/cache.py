"""`cag cache`: see, empty and fill the answer caches."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from cagserver.api.client import Client
from cagserver.cli.operate import hit_share
from cagserver.cli.options import AsJson, Config, StateDir, TenantName, Url
from cagserver.cli.output import brief, counted, say, show_json, show_table, tracked
from cagserver.cli.reports import report
from cagserver.errors import CagError
from cagserver.settings import load_settings

app = typer.Typer(help="See, empty and fill the answer caches.", no_args_is_help=True)

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@app.command()
def stats(
    tenant: TenantName = None,
    as_json: AsJson = False,
    url: Url = None,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Show the hit rate by layer, and what it has saved since the server started."""
    tenants = Client(url, config, state_dir).admin("status")["tenants"]
    shown = [each for each in tenants if tenant in (None, each["name"])]
    if not shown:
        raise CagError(f"There is no tenant {tenant!r}. `cag status` lists them.")
    if as_json:
        rows = [{"name": t["name"], "requests": t["requests"], **t["counts"]} for t in shown]
        return show_json({"tenants": rows})
    for each in shown:
        requests, counts = each["requests"], each["counts"]
        say(f"{each['name']}: {counted(sum(requests.values()), 'answer')}")
        show_table(
            ["Served", ">Answers", ">Share"],
            [(layer, count, hit_share(requests, layer)) for layer, count in requests.items()],
        )
        say(f"Saved {counts['saved_tokens']:,.0f} tokens and {counts['saved_seconds']:,.1f} s")
        say(
            f"Stale rejections {counts['stale_rejections']:,.0f}, forced misses "
            f"{counts['forced_misses']:,.0f}, early refreshes {counts['early_refreshes']:,.0f}\n"
        )


@app.command()
@report
def top(found: list[dict[str, Any]]) -> None:
    """Show the most asked questions."""
    if found:
        rows = [(each["count"], each["tenant"], brief(each["question"])) for each in found]
        show_table([">Asked", "Tenant", "Question"], rows)
    else:
        say("No question is on record.")


@app.command()
@report
def shadow(found: list[dict[str, Any]]) -> None:
    """Show what `--semantic on` would have served, beside the fresh answers."""
    for each in found:
        say(
            f"{each['tenant']}: {counted(each['would_be_hits'], 'would-be hit')}, which would "
            f"have saved {each['tokens']:,} tokens and {each['seconds']:,.1f} s "
            f"(within {each['period_seconds'] / 3600:g} h; semantic is now {each['mode']})"
        )
        for hit in each["latest"]:
            say(f"\n  Asked    {brief(hit['question'])}\n    fresh  {brief(hit['fresh_answer'])}")
            say(f"  Matched  {brief(hit['matched_question'])}")
            say(f"    cached {brief(hit['cached_answer'])}")


@app.command()
def purge(
    tenant: Annotated[
        str | None,
        typer.Option(help="Only this tenant. For a removed one, also erase its uploads now."),
    ] = None,
    question: Annotated[str | None, typer.Option(help="Only this question.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Erase cached answers, and their questions from the records and every report."""
    done = Client(url, config, state_dir).admin("purge", {"tenant": tenant, "question": question})
    return show_json(done) if as_json else say(f"Erased {counted(done['answers'], 'answer')}.")


@app.command()
def warm(
    file: Annotated[Path, typer.Argument(help="One question a line, or CSV or JSON Lines.")],
    tenant: TenantName = None,
    like: Annotated[
        str, typer.Option(help="The other fields that your clients send, as a JSON object.")
    ] = "{}",
    as_json: AsJson = False,
    url: Url = None,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Answer a file of questions into the cache, behind live traffic."""
    from cagserver.documents.question_files import read_questions

    try:
        fields = dict(json.loads(like))
        leading = list(fields.pop("messages", []))
    except (ValueError, TypeError):
        raise typer.BadParameter('--like takes JSON, such as {"temperature": 0.7}') from None
    client, results = Client(url, config, state_dir), Counter[str]()
    for question in tracked(read_questions(file), "Answering"):
        request = fields | {"messages": [*leading, {"role": "user", "content": question}]}
        results[client.admin("warm", {"tenant": tenant, "request": request})["cache"]] += 1
    done = {"answered": results.pop("miss", 0), "barred": results.pop("bypass", 0)}
    done["already_cached"] = results.total()
    if as_json:
        return show_json(done)
    say("{answered} answered, {already_cached} already cached, {barred} barred.".format(**done))


@app.command()
def pairs(
    file: Annotated[Path, typer.Argument(help="JSON Lines or CSV, with a, b and same.")],
    kb: Annotated[Path | None, typer.Option(help="Use this folder's abbreviations.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Measure the semantic cache on your own labelled pairs of questions. Needs no server."""
    from cagserver.cache import semantic
    from cagserver.documents.folders import Folders
    from cagserver.documents.question_files import read_rows
    from cagserver.models.embedding import Embedder
    from cagserver.models.verifier import Verifier

    labelled = []
    for row in read_rows(file, [("a",), ("b",), ("same",)]):
        if (same := _TRUTH.get(str(row["same"]).lower())) is None:
            raise CagError(f'"same" is {row["same"]!r} for {row["a"]!r}. Write true or false.')
        labelled.append((str(row["a"]), str(row["b"]), same))
    settings = load_settings({"config": config, "kb": kb})
    documents = Folders.of(settings, settings, None).read()[0].documents if kb else ()
    glossary = semantic.Glossary.of(document.text for document in documents)
    embedder = Embedder(semantic.DEFAULT_QUESTION_EMBEDDER, settings.embedder_device)
    matcher = semantic.Matcher(embedder, Verifier())
    done = semantic.evaluate_pairs(matcher, tracked(labelled, "Judging"), glossary)
    if as_json:
        rates = {"recall": done.recall, "false_hit_rate": done.false_hit_rate}
        return show_json(rates | asdict(done))
    say(f"Recall      {done.recall:.1%} ({done.hits} of {done.same} pairs that are the same)")
    say(f"False hits  {done.false_hit_rate:.1%} ({len(done.false_hits)} of {done.different})")
    for a, b in done.false_hits:
        say(f"\n  {brief(a)}\n  {brief(b)}")
