"""Reads the settings. Flags win over `CAG_*` variables, which win over `cag.toml`."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from cagserver.errors import CagError
from cagserver.remotes import is_remote
from cagserver.settings.schema import (
    WHO_IS_LET_IN,
    Settings,
    SignInSettings,
    TenantOptions,
    TenantSettings,
)
from cagserver.settings.values import as_path

CONFIG_NAME = "cag.toml"
_OVERRIDABLE = TenantOptions.model_fields.keys() - {"kb"}


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """Read all three sources. A flag that is None was not given."""
    _refuse_misspelt_variables()
    given = EnvSettingsSource(Settings)() | {k: v for k, v in flags.items() if v is not None}
    path = Path(as_path(given.get("config", CONFIG_NAME))).absolute()
    from_file = _read_config(path) if "config" in given or path.exists() else {}
    values: dict[str, Any] = {"state_dir": path.parent / ".cag"} | from_file | given
    try:
        settings = Settings(**values)
    except ValidationError as error:
        raise CagError("; ".join(map(_explain, error.errors()))) from None
    for name, table in settings.tenants.items():
        if "kb" not in table.model_fields_set:
            raise CagError(f'Tenant {name} has no folder. Add kb = "..." to [tenants.{name}].')
    # A flag is for this run, so it wins even over a tenant's own table.
    forced = {k: getattr(settings, k) for k in _OVERRIDABLE if flags.get(k) is not None}
    tables = {name: table.model_copy(update=forced) for name, table in settings.tenants.items()}
    return settings.model_copy(update={"config": path, "tenants": tables})


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CagError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError:
        raise CagError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise CagError(
            f"{path} is not valid TOML: {error}. Text goes in straight quotes, "
            "and text with backslashes in single ones."
        ) from None
    tenants = table.get("tenants")
    for section in [table, *(tenants.values() if isinstance(tenants, dict) else ())]:
        if isinstance(section, dict):
            _anchor_paths(section, path.parent)
    if isinstance(model := table.get("model"), str) and (path.parent / model).is_dir():
        table["model"] = str(path.parent / model)
    return table


def _anchor_paths(section: dict[str, Any], folder: Path) -> None:
    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if is_remote(value):
            return value
        return folder / as_path(value) if isinstance(value, str) and value.strip() else value

    for key in section.keys() & {"kb", "state_dir", "warm_file"}:
        section[key] = anchor(section[key])


def inherited_environment() -> dict[str, str]:
    """For a program that we start: without our settings, whose names may be in any case."""
    return {k: v for k, v in os.environ.items() if not k.upper().startswith("CAG_")}


def _refuse_misspelt_variables() -> None:
    # Only near misses: orchestrators set variables such as CAG_SERVICE_HOST on their own.
    for variable in os.environ:
        name = variable.removeprefix("CAG_").lower()
        if variable.startswith("CAG_") and name not in Settings.model_fields:
            known = Settings.model_fields.keys() - WHO_IS_LET_IN  # CAG_KEY may be a script's own
            for meant in difflib.get_close_matches(name, known, 1, cutoff=0.75):
                raise CagError(f"Unknown variable {variable}. Did you mean CAG_{meant.upper()}?")


def _explain(error: ErrorDetails) -> str:
    """Describe a bad setting without its value, which may be a key."""
    place = ".".join(str(part) for part in error["loc"] if part != "[key]")
    if error["type"] == "extra_forbidden":
        name = str(error["loc"][-1])
        if error["loc"][0] == "sign_in":
            return (
                f"[sign_in] has no {name}, only {', '.join(SignInSettings.model_fields)}. The "
                "secret is CAG_SIGN_IN_SECRET, and other settings go above the first [table]."
            )
        if name in Settings.model_fields:
            return f"{place} applies to the whole server. Move it above the first [table]."
        known = TenantSettings if len(error["loc"]) > 1 else Settings
        meant = difflib.get_close_matches(name, known.model_fields, 1)
        return f"Unknown setting {place}. " + (
            f"Did you mean {meant[0]}?" if meant else "See docs/configuration.md for the names."
        )
    return f"Setting {place}: {error['msg'].removeprefix('Value error, ')}"
