"""What was configured. Flags win over `CAG_*` variables, which win over `cag.toml`."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    PlainValidator,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from cagserver.errors import CagError
from cagserver.keys import KeyEntry, is_sendable
from cagserver.remotes import Remote, is_remote, parse_remote

CONFIG_NAME = "cag.toml"
DEFAULT_TENANT = "default"
MIB = 1 << 20
_CUMULATIVE = ("exclude", "cache_never", "cache_headers")
"""These keep things private, so a tenant's list adds to the top level's."""

Mode = Literal["full", "retrieval"]
ModeChoice = Literal["auto", "full", "retrieval"]
EngineChoice = Literal["auto", "embedded", "vllm"]
AttentionChoice = Literal["auto", "shared", "stock"]
GroundingChoice = Literal["off", "on", "strict"]
SemanticChoice = Literal["off", "shadow", "on"]


def _as_list(value: Any) -> Any:
    """One value stands for a list of one; a variable spells a longer list as JSON."""
    if isinstance(value, str) and re.match(r'\[\s*(\]|\{?\s*")', value):
        return json.loads(value)
    if isinstance(value, str) and "," in value:
        raise ValueError('a comma may be part of one value or part two; write a list: ["a", "b"]')
    return [value] if isinstance(value, str | Path) else value


def _as_tables(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _as_path(value: Any) -> Any:
    """No shell has seen a path from a file or a service manager."""
    if isinstance(value, str) and not value.strip():
        raise ValueError("the path is empty")
    return os.path.expanduser(value) if isinstance(value, str | Path) else value  # noqa: PTH111


def _as_typed(value: Any) -> Any:
    if isinstance(value, str | Path) and re.search(r"[\x00-\x1f]", str(value)):
        raise ValueError("in double quotes a backslash starts an escape; use single quotes")
    return value


def _as_entry(value: Any) -> Path | Remote:
    if not isinstance(value, str | Path):
        raise ValueError("an entry is a folder or a URL, in quotes")
    return parse_remote(str(value)) if is_remote(value) else Path(_as_path(_as_typed(value)))


def _as_base_urls(value: Any) -> Any:
    """One URL is for every document. A table has one for each folder."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("{") else {"": value}
    if not isinstance(value, dict):
        return value
    if not all(re.match(r"https?://[^\s/@{]+(/\S*)?$", str(url)) for url in value.values()):
        raise ValueError("it takes URLs without credentials, such as https://example.com/docs/")
    return {f"{folder.strip('/')}/".lstrip("/"): url for folder, url in value.items()}


def _as_regex(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"[\x00-\x08]", value):
        raise ValueError("in double quotes \\b is a backspace; put the pattern in single quotes")
    return value


def _as_glob(value: str) -> str:
    """These are valid in a .gitignore but match nothing, so an excluded folder would be served."""
    if re.search(r"^!?(\.{1,2}/|\s)|\\\w|[\x00-\x1f]", value):
        raise ValueError('write it from the folder of documents, with / and no ./, as in "hr/old/"')
    return value


def _stripped(value: Any) -> Any:
    """A key that was pasted or read from a file often ends in a newline."""
    return value.strip() if isinstance(value, str) else value


def _sendable(key: SecretStr) -> SecretStr:
    if not is_sendable(key.get_secret_value()):
        raise ValueError("a key must be one line of ASCII; look for curly quotes around it")
    return key


def _as_issuer(url: str) -> str:
    """Whoever could alter what it publishes could sign in as anyone."""
    if not re.match(r"https://[^/]|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", url):
        raise ValueError("it must begin with https://, unless the provider is on this machine")
    return url.removesuffix("/.well-known/openid-configuration").rstrip("/")


def _as_color(value: str) -> str:
    if not re.fullmatch("#?([0-9a-fA-F]{3}){1,2}", value):
        raise ValueError('it takes hexadecimal digits in quotes, such as "#0d7064"')
    return "#" + value.removeprefix("#")


T = TypeVar("T")
Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Place = Annotated[Path, BeforeValidator(_as_path), BeforeValidator(_as_typed)]
Entry = Annotated[Path | Remote, PlainValidator(_as_entry)]
Pattern = Annotated[re.Pattern[str], BeforeValidator(_as_regex)]
Glob = Annotated[str, AfterValidator(_as_glob)]
Origin = Annotated[str, AfterValidator(lambda origin: origin.lower().rstrip("/"))]
Secret = Annotated[SecretStr, BeforeValidator(_stripped), Field(min_length=1)]
ApiKey = Annotated[Secret, AfterValidator(_sendable)]
Word = Annotated[str, BeforeValidator(_stripped), Field(min_length=1)]
TenantName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class TenantOptions(BaseModel):
    """Set at the top level for all tenants, or in one tenant's table."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kb: Many[Entry] = _setting(
        (Path("kb"),), "A folder of documents or a [URL](connectors.md), or several.", min_length=1
    )
    sync_seconds: float = _setting(
        300, "Between syncs of a URL in `kb`. 0: only at a start and on `cag reload`.", ge=0
    )
    base_url: Annotated[dict[str, str], BeforeValidator(_as_base_urls)] = _setting(
        {}, "Where the documents are published, so that [sources link](documents.md#links) there."
    )
    include: Many[Glob] = _setting((), "Read only files that match these gitignore patterns.")
    exclude: Many[Glob] = _setting((), "Skip files that match these gitignore patterns.")
    instructions: str | None = _setting(None, "Replaces the built-in instructions to the model.")
    mode: ModeChoice = _setting("auto", "`auto` holds the whole corpus in the prompt if it fits.")
    grounding: GroundingChoice = _setting(
        "on", "[Checks answers](grounding.md). `strict` shows only what the documents back."
    )
    decline_text: str = _setting(
        "", "The reply when the documents lack the answer. Unset: ours, in the asker's language."
    )
    focus_tokens: int = _setting(
        100, "In full mode, the most tokens of passages to repeat before the question.", ge=0
    )
    retrieval_tokens: int = _setting(2000, "Tokens of passages in a retrieval prompt.", ge=200)
    max_tokens: int = _setting(1024, "An answer's length limit, unless its request has one.", ge=1)
    max_concurrent: int | None = _setting(
        None, "Answers generated at once. Unset: 128 shared out among the tenants.", ge=1
    )
    max_queue: int = _setting(256, "Answers that may wait their turn. Further ones get 429.", ge=0)
    max_public: int = _setting(4, "Answers generated at once for public keys, beside those.", ge=1)
    semantic: SemanticChoice = _setting(
        "shadow", "`on` serves verified paraphrases; `shadow` only records them."
    )
    cache_ttl: float = _setting(86_400, "Seconds an answer is kept. 0 turns caching off.", ge=0)
    cache_allow: Many[Pattern] = _setting(
        (), "Cache only questions that match one of these regular expressions."
    )
    cache_never: Many[Pattern] = _setting(
        (), "Never cache a conversation that matches one of these regular expressions."
    )
    cache_headers: Many[str] = _setting((), "Request headers whose values join the cache key.")
    warm_top: int = _setting(
        20, "How many of the most asked questions to answer again after a start or reload.", ge=0
    )
    warm_file: Place | None = _setting(None, "A file of questions to answer along with those.")
    record_days: float | None = _setting(
        None, "Days that [questions](feedback.md) are kept. Unset: 30, or 0 without a cache.", ge=0
    )
    chat_days: float | None = _setting(
        None, "Days that an account keeps [chats](page.md#saved-chats). Unset: `record_days`.", ge=0
    )
    brand_name: Word | None = _setting(None, "The [name](page.md#branding) on the page and widget.")
    brand_color: Annotated[str, AfterValidator(_as_color)] | None = _setting(
        None, "Their colour, such as `#0d7064`."
    )
    suggested_questions: Many[Word] = _setting((), "Questions that an empty chat offers.")

    @property
    def days_of_chats(self) -> float:
        return self.days_recorded if self.chat_days is None else self.chat_days

    @property
    def days_recorded(self) -> float:
        return (30 if self.cache_ttl else 0) if self.record_days is None else self.record_days

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, about: ValidationInfo) -> Any:
        """`cache_ttl = true` would mean one second."""
        kind = cls.model_fields[str(about.field_name)].annotation
        if value is True and {kind, *get_args(kind)} & {int, float}:
            raise ValueError("it takes a number")
        return value


class TenantSettings(TenantOptions):
    """Adds who is let in, which no tenant inherits."""

    keys: Many[KeyEntry] = _setting((), "The tenant's [keys](keys.md), from `cag key new`.")
    groups: Many[Word] = _setting((), "Groups whose people may [sign in](sign-in.md) as readers.")
    editor_groups: Many[Word] = _setting((), "Groups whose people may sign in as editors.")


WHO_IS_LET_IN = TenantSettings.model_fields.keys() - TenantOptions.model_fields.keys()


class SignInSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    issuer: Annotated[Word, AfterValidator(_as_issuer)]
    client_id: Word
    admin_groups: Many[Word] = ()
    groups_claim: Many[Word] = ("groups",)
    scopes: Many[Word] = ()
    agent_scopes: Many[Word] = ()
    audience: Word | None = None
    session_hours: float = Field(default=12, gt=0, le=24 * 90, strict=True)


class Settings(BaseSettings, TenantSettings):
    model_config = SettingsConfigDict(
        env_prefix="CAG_", env_ignore_empty=True, enable_decoding=False, extra="forbid"
    )

    config: Path | None = _setting(None, "The settings file. Unset: `./cag.toml`, if it exists.")
    state_dir: Place = _setting(Path(".cag"), "Where caches and keys are kept, beside `cag.toml`.")
    host: str = _setting("127.0.0.1", "The address to listen on. Beyond loopback needs a key.")
    port: int = _setting(8000, "The port to listen on. 0 takes a free one.", ge=0, le=65_535)
    url: str | None = _setting(None, "The server that client commands talk to. Unset: the local.")
    api_key: ApiKey | None = _setting(None, "The key without tenants; also the clients' key.")
    admin_key: ApiKey | None = _setting(None, "Opens `/admin`. Unset: made in the state folder.")
    metrics_key: ApiKey | None = _setting(None, "Opens `/metrics` and nothing else.")
    sign_in: Annotated[SignInSettings | None, BeforeValidator(_as_tables)] = _setting(
        None, "A table that lets people [sign in](sign-in.md) with OpenID Connect."
    )
    sign_in_secret: Secret | None = _setting(None, "The client secret for that provider.")
    cors_origins: Many[Origin] = _setting((), "Web origins that may call the API from a browser.")
    trusted_proxies: Many[IPvAnyNetwork] = _setting(
        (), "Addresses or networks whose `X-Forwarded-For` names a public key's visitor."
    )
    log_format: Literal["text", "json"] = _setting("text", "The form of log lines.")
    shutdown_seconds: float = _setting(20, "How long running answers get after SIGTERM.", ge=0)
    max_body_bytes: int = _setting(4 * MIB, "The largest request body.", ge=1)
    max_connections: int = _setting(
        2048, "Requests in progress, half for one of several tenants. Twice as many sockets.", ge=1
    )

    model: str | None = _setting(None, "A hub name or a local folder. Unset: chosen by hardware.")
    engine: EngineChoice = _setting("auto", "`auto` takes vLLM if installed and there is a GPU.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "The precision of weights and KV. `auto` takes what is fast here."
    )
    weight_dtype: Literal["auto", "model", "int8"] = _setting(
        "auto", "On a CPU. With `dtype` unset, `auto` takes `int8` from a billion weights up."
    )
    device: str = _setting("auto", "The embedded engine's torch device.")
    attention: AttentionChoice = _setting(
        "auto", "In vLLM: `shared` reads a corpus once a step. `auto` falls back to `stock`."
    )
    kv_dtype: Literal["auto", "model", "fp8"] = _setting(
        "auto", "vLLM's KV. `auto` takes `fp8` if only that keeps a corpus resident."
    )
    kv_bytes: int | None = _setting(None, "KV memory. Unset: sized from free memory.", ge=1)
    kv_disk_bytes: int = _setting(
        32 << 30, "Disk for KV, so that a restart needs no prefill. 0 turns it off.", ge=0
    )
    drafts: bool | None = _setting(
        None, "Guess tokens from the prompt. Unset: on when embedded, off in vLLM."
    )
    vllm_url: str | None = _setting(None, "Attach to this running vLLM instead of starting one.")
    vllm_api_key: Secret | None = _setting(None, "The attached vLLM's API key.")
    vllm_command: str | None = _setting(None, "The `vllm` program. Unset: the one installed.")
    vllm_memory_share: float | None = _setting(
        None, "The share of the card that vLLM takes. Unset: what is free, up to 0.9.", gt=0, le=1
    )
    vllm_args: Many[str] = _setting((), "Further arguments for `vllm serve`. They win over ours.")

    watch: bool = _setting(True, "Reload when the documents or `cag.toml` change.")
    settle_seconds: float = _setting(2, "How long files must rest before they are read.", ge=0)
    max_files: int = _setting(50_000, "The most files in one tenant's folders.", ge=1)
    max_file_bytes: int = _setting(100 * MIB, "The largest document.", ge=1)
    max_unpacked_bytes: int = _setting(500 * MIB, "The largest document once unzipped.", ge=1)
    max_pages: int = _setting(10_000, "The most URLs fetched from one web site.", ge=1)
    max_source_bytes: int = _setting(
        2048 * MIB, "The most fetched from one URL in `kb`, or uploaded to one tenant.", ge=1
    )
    max_upload_bytes: int = _setting(32 * MIB, "The largest upload.", ge=1)
    convert_seconds: float = _setting(60, "The longest that one conversion may take.", gt=0)
    embedder: str | None = _setting(None, "Retrieval's embedding model; `off` for BM25 alone.")
    reranker: str | None = _setting(None, "Retrieval's cross-encoder, or `off`. Needs an embedder.")
    embedder_device: str = _setting("cpu", "The torch device for embedding models.")

    redis_url: Secret | None = _setting(None, "Keep answers in Redis or Valkey, not SQLite.")
    cache_max_entries: int = _setting(100_000, "Answers kept for each tenant.", ge=1)
    database_url: Secret | None = _setting(
        None, "Keep [records](records.md) in this PostgreSQL. Unset: SQLite in the state folder."
    )

    tenants: Annotated[dict[TenantName, TenantSettings], BeforeValidator(_as_tables)] = _setting(
        {}, "One table for each tenant."
    )

    def resolved_tenants(self) -> dict[str, TenantSettings]:
        """Every tenant with the top level's options filled in; `default` if none is named."""
        let_in = {name: getattr(self, name) for name in WHO_IS_LET_IN}
        tables = self.tenants or {DEFAULT_TENANT: TenantSettings(**let_in)}
        inherited = {name: getattr(self, name) for name in TenantOptions.model_fields}
        inherited["max_concurrent"] = self.max_concurrent or max(8, 128 // len(tables))
        return {
            name: table.model_copy(
                update={k: v for k, v in inherited.items() if k not in table.model_fields_set}
                | {k: inherited[k] + getattr(table, k) for k in _CUMULATIVE}
            )
            for name, table in tables.items()
        }


_OVERRIDABLE = TenantOptions.model_fields.keys() - {"kb"}


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """Read all three sources. A flag that is None was not given."""
    _refuse_misspelt_variables()
    given = EnvSettingsSource(Settings)() | {k: v for k, v in flags.items() if v is not None}
    path = Path(_as_path(given.get("config", CONFIG_NAME))).absolute()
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
        return folder / _as_path(value) if isinstance(value, str) and value.strip() else value

    for key in section.keys() & {"kb", "state_dir", "warm_file"}:
        section[key] = anchor(section[key])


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
