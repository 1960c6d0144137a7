"""`cag gaps`, `cag backup` and `cag restore`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from cagserver.cli.options import AsJson, Config, StateDir
from cagserver.cli.output import brief, counted, say, show_json, show_table
from cagserver.cli.reports import report
from cagserver.settings import load_settings, revealed
from cagserver.state import State

_REASONS = ("declined", "unsupported", "rated_down")


@report
def gaps(found: dict[str, Any]) -> None:
    """Show what the documents lack: questions that were declined, unsupported or rated down."""
    if not found["gaps"]:
        return say("No gap is on record.")
    rows = [
        (gap["count"], *(gap[each] for each in _REASONS), gap["tenant"], brief(gap["question"]))
        for gap in found["gaps"]
    ]
    show_table([">Asked", ">Declined", ">Unsupported", ">Rated down", "Tenant", "Question"], rows)
    if ungrouped := found["ungrouped"]:
        say(f"\nStill being grouped by meaning: {counted(ungrouped, 'wording')}. Look again soon.")


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write. An older backup is replaced.")],
    as_json: AsJson = False,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Save the uploads, questions, ratings and admin key. The server may be running."""
    from cagserver.records.backup.saving import save

    settings = load_settings({"config": config, "state_dir": state_dir})
    saved = save(file, State(settings.state_dir), revealed(settings.database_url))
    if as_json:
        return show_json(asdict(saved))
    what = f"{counted(saved.uploads, 'upload')} and {counted(saved.questions, 'question')}"
    say(f"Saved {what} to {file} ({counted(saved.size, 'byte')}). Keep it private.")


def restore(
    file: Annotated[Path, typer.Argument(help="A file from `cag backup`.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace uploads that have changed since.")
    ] = False,
    as_json: AsJson = False,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Bring back what a backup holds and the records lack. The server may be running."""
    from cagserver.records.backup import restoring

    settings = load_settings({"config": config, "state_dir": state_dir})
    is_configured = settings.tenants or (settings.config and settings.config.exists())
    tenants = settings.resolved_tenants() if is_configured else None
    state, url = State(settings.state_dir), revealed(settings.database_url)
    done = restoring.restore(file, state, url, tenants, overwrite)
    if as_json:
        return show_json(asdict(done))
    what = f"{counted(len(done.uploads), 'upload')} and {counted(done.questions, 'question')}"
    made = time.strftime("%Y-%m-%d %H:%M", time.localtime(done.made_at))
    say(f"Restored {what} from the backup of {made}.")
    for name in done.uploads:
        say(f"  {name}")
    if done.kept_uploads:
        say(f"Changed since, and kept; --overwrite replaces them: {', '.join(done.kept_uploads)}")
    if done.unknown_tenants:
        say(f"Left out, as the settings have no such tenant: {', '.join(done.unknown_tenants)}")
    if done.damaged_file:
        say(f"The damaged database is now {done.damaged_file}. Delete it once all is well.")
