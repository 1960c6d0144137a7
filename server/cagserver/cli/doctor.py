"""`cag doctor`."""

import signal
import sys
from typing import Annotated

import typer

from cagserver.cli.options import Config, EngineOption, Kb, Model
from cagserver.cli.output import inert, say
from cagserver.settings import load_settings


def doctor(
    kb: Kb = None,
    config: Config = None,
    model: Model = None,
    engine: EngineOption = None,
    compare: Annotated[
        bool, typer.Option(help="Start vLLM a second time, to compare shared and stock attention.")
    ] = True,
    corpus_tokens: Annotated[
        int | None,
        typer.Option(min=500, help="The comparison's corpus. Default: 32,000; 4,000 on a CPU."),
    ] = None,
    clients: Annotated[
        int | None,
        typer.Option(min=2, max=128, help="The comparison's load. Default: 64; 16 on a CPU."),
    ] = None,
) -> None:
    """Prove this machine with a real server, and print a report to paste into a bug.

    It leaves your state folder and port alone. Exits 1 if a check fails.
    """
    settings = load_settings({"kb": kb, "config": config, "model": model, "engine": engine})
    # The default ending would leave the scratch server running.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    from cagserver.doctor.comparison import Load
    from cagserver.doctor.examination import examine
    from cagserver.doctor.report import Report

    report = Report(settings, lambda text: print(inert(text), file=sys.stderr, flush=True))
    try:
        examine(settings, report, Load(corpus_tokens, clients) if compare else None)
    except BaseException:
        report.fail("doctor", "It was stopped before its end. Run it again.")
        raise
    finally:
        say(f"\n{report.text()}")
    raise typer.Exit(report.has_failed)
