"""The `cag` command. Each command imports what it needs when it runs, so that clients are quick."""

import io
import os
import sys
from typing import Annotated

import typer

from cagserver import __version__
from cagserver.api.client import NoServer
from cagserver.cli import ask, cache, check, doctor, evaluate, keys, mcp, operate, records, serve
from cagserver.cli.output import complain
from cagserver.errors import CagError

EXIT_FAILED = 1
EXIT_NO_SERVER = 3

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve.serve)
app.command()(check.check)
app.command()(doctor.doctor)
app.command()(ask.ask)
app.command()(mcp.mcp)
app.command()(operate.status)
app.command()(operate.reload)
app.command()(records.gaps)
app.command()(records.backup)
app.command()(records.restore)
app.command("eval")(evaluate.evaluate)
app.add_typer(cache.app, name="cache")
app.add_typer(keys.app, name="key")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def cag(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Serve a folder of documents as an OpenAI-compatible chat endpoint."""


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # documents outrun a legacy locale
    try:
        app()
    except OSError as error:  # such as a full disk under redirected output
        complain(str(error))
        sys.exit(EXIT_FAILED)
    except CagError as error:
        complain(str(error))
        sys.exit(EXIT_NO_SERVER if isinstance(error, NoServer) else EXIT_FAILED)
