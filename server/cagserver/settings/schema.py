"""Every setting, with its default and the description that docs/configuration.md shows."""

from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from cagserver.keys import KeyEntry
from cagserver.settings.values import (
    ApiKey,
    BaseUrls,
    Color,
    Entry,
    Glob,
    Issuer,
    Many,
    Origin,
    Pattern,
    Place,
    Secret,
    Table,
    TenantName,
    Word,
)

DEFAULT_TENANT = "default"
_MIB = 1 << 20
_CUMULATIVE = ("exclude", "cache_never", "cache_headers")
"""These keep things private, so a tenant's list adds to the top level's."""

Mode = Literal["full", "retrieval"]
ModeChoice = Literal["auto", "full", "retrieval"]
EngineChoice = Literal["auto", "embedded", "vllm"]
AttentionChoice = Literal["auto", "shared", "stock"]
GroundingChoice = Literal["off", "on", "strict"]
SemanticChoice = Literal["off", "shadow", "on"]


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class TenantOptions(BaseModel):
    """Set at the top level for all tenants, or in one tenant's table."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kb: Many[Entry] = _setting(
        (Path("kb"),),
        "A folder of documents or a [URL](documents.md#sources), or several.",
        min_length=1,
    )
    sync_seconds: float = _setting(
        300, "How often a URL in `kb` is fetched. 0: only at a start and on `cag reload`.", ge=0
    )
    base_url: BaseUrls = _setting(
        {}, "Where the documents are published, so that [sources link](documents.md#links) there."
    )
    include: Many[Glob] = _setting((), "Read only files that match these gitignore patterns.")
    exclude: Many[Glob] = _setting((), "Skip files that match these gitignore patterns.")
    instructions: str | None = _setting(None, "Replaces the built-in instructions to the model.")
    mode: ModeChoice = _setting("auto", "`auto` gives the model all the documents if they fit.")
    grounding: GroundingChoice = _setting(
        "on", "[Checks answers](answers.md#grounding). `strict` shows only what is backed."
    )
    decline_text: str = _setting(
        "", "The reply when the documents lack the answer. Unset: ours, in the asker's language."
    )
    focus_tokens: int = _setting(
        150, "In full mode, the most tokens of passages to repeat before the question.", ge=0
    )
    retrieval_tokens: int = _setting(2000, "Tokens of passages in a retrieval prompt.", ge=200)
    max_tokens: int = _setting(1024, "An answer's length limit, unless its request has one.", ge=1)
    max_concurrent: int | None = _setting(
        None, "Answers generated at once. Unset: 128 shared out among the tenants.", ge=1
    )
    max_queue: int = _setting(256, "Answers that may wait their turn. Further ones get 429.", ge=0)
    max_public: int = _setting(
        4, "Answers generated at once for public keys, on top of `max_concurrent`.", ge=1
    )
    semantic: SemanticChoice = _setting(
        "shadow", "`on` serves a cached answer to a reworded question. `shadow` only reports it."
    )
    cache_ttl: float = _setting(86_400, "Seconds an answer is kept. 0 turns caching off.", ge=0)
    cache_allow: Many[Pattern] = _setting(
        (), "Cache only questions that match one of these regular expressions."
    )
    cache_never: Many[Pattern] = _setting(
        (), "Never cache a conversation that matches one of these regular expressions."
    )
    cache_headers: Many[str] = _setting(
        (), "Requests share a cached answer only if these headers are the same."
    )
    warm_top: int = _setting(
        20, "How many of the most asked questions to answer again after a start or reload.", ge=0
    )
    warm_file: Place | None = _setting(
        None, "A file of questions to answer after a start or reload."
    )
    record_days: float | None = _setting(
        None,
        "Days that [questions](security.md#recorded-questions) are recorded for. "
        "Unset: 30, or 0 if `cache_ttl` is 0.",
        ge=0,
    )
    chat_days: float | None = _setting(
        None,
        "Days that an account keeps [chats](handbook.md#saved-chats). Unset: `record_days`.",
        ge=0,
    )
    brand_name: Word | None = _setting(
        None, "The [name](handbook.md#branding) on the page and widget."
    )
    brand_color: Color | None = _setting(
        None, "The colour of the page and widget, such as `#0d7064`."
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

    keys: Many[KeyEntry] = _setting(
        (), "The tenant's [keys](security.md#keys), from `cag key new`."
    )
    groups: Many[Word] = _setting((), "Groups whose people may [sign in](handbook.md) as readers.")
    editor_groups: Many[Word] = _setting((), "Groups whose people may sign in as editors.")


WHO_IS_LET_IN = TenantSettings.model_fields.keys() - TenantOptions.model_fields.keys()


class SignInSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    issuer: Issuer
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
    state_dir: Place = _setting(
        Path(".cag"), "The state folder. By default it is beside `cag.toml`."
    )
    host: str = _setting(
        "127.0.0.1", "The address to listen on. Any but this machine's own needs a key or sign-in."
    )
    port: int = _setting(8000, "The port to listen on. 0 takes a free one.", ge=0, le=65_535)
    url: str | None = _setting(
        None, "The server that commands talk to. Unset: the one on this state folder."
    )
    api_key: ApiKey | None = _setting(
        None, "The key of a server without tenants, and the one that `cag ask` sends."
    )
    admin_key: ApiKey | None = _setting(None, "Opens `/admin`. Unset: made in the state folder.")
    metrics_key: ApiKey | None = _setting(None, "Opens `/metrics` and nothing else.")
    sign_in: Table[SignInSettings | None] = _setting(
        None, "A table that lets people [sign in](handbook.md) with OpenID Connect."
    )
    sign_in_secret: Secret | None = _setting(None, "The client secret from your sign-in provider.")
    cors_origins: Many[Origin] = _setting((), "Web origins that may call the API from a browser.")
    trusted_proxies: Many[IPvAnyNetwork] = _setting(
        (), "Addresses or networks whose `X-Forwarded-For` names a public key's visitor."
    )
    log_format: Literal["text", "json"] = _setting("text", "The form of log lines.")
    shutdown_seconds: float = _setting(20, "How long running answers get after SIGTERM.", ge=0)
    max_body_bytes: int = _setting(4 * _MIB, "The largest request body.", ge=1)
    max_connections: int = _setting(
        2048, "The most requests in progress. One of several tenants may have half of them.", ge=1
    )

    model: str | None = _setting(
        None, "A Hugging Face name or a folder. Unset: chosen for the hardware."
    )
    engine: EngineChoice = _setting("auto", "`auto` takes vLLM if installed and there is a GPU.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "The precision of weights and KV. `auto` takes what is fast here."
    )
    weight_dtype: Literal["auto", "model", "int8"] = _setting(
        "auto",
        "On a CPU, `auto` rounds a billion weights or more to `int8`, unless `dtype` is set.",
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
        None, "Write faster by guessing from the prompt. Unset: on when embedded, off in vLLM."
    )
    vllm_url: str | None = _setting(None, "Attach to this running vLLM instead of starting one.")
    vllm_api_key: Secret | None = _setting(None, "The attached vLLM's API key.")
    vllm_command: str | None = _setting(None, "The `vllm` program. Unset: the one installed.")
    vllm_memory_share: float | None = _setting(
        None, "The share of the card that vLLM takes. Unset: what is free, up to 0.9.", gt=0, le=1
    )
    vllm_args: Many[str] = _setting((), "Further arguments for `vllm serve`. They win over ours.")

    watch: bool = _setting(True, "Reload when the documents or `cag.toml` change.")
    settle_seconds: float = _setting(
        2, "How long files must stay unchanged before they are read.", ge=0
    )
    max_files: int = _setting(50_000, "The most files in one tenant's folders.", ge=1)
    max_file_bytes: int = _setting(100 * _MIB, "The largest document.", ge=1)
    max_unpacked_bytes: int = _setting(500 * _MIB, "The largest document once unzipped.", ge=1)
    max_pages: int = _setting(10_000, "The most URLs fetched from one web site.", ge=1)
    max_source_bytes: int = _setting(
        2048 * _MIB, "The most fetched from one URL in `kb`, or uploaded to one tenant.", ge=1
    )
    max_upload_bytes: int = _setting(32 * _MIB, "The largest upload.", ge=1)
    convert_seconds: float = _setting(60, "The longest that one conversion may take.", gt=0)
    embedder: str | None = _setting(
        None, "The model that searches by meaning. `off` searches by words alone."
    )
    reranker: str | None = _setting(
        None, "The model that orders search results, or `off`. It needs an embedder."
    )
    embedder_device: str = _setting("cpu", "The torch device for embedding models.")

    redis_url: Secret | None = _setting(None, "Keep answers in Redis or Valkey, not SQLite.")
    cache_max_entries: int = _setting(100_000, "Answers kept for each tenant.", ge=1)
    database_url: Secret | None = _setting(
        None, "Keep [records](operations.md#records) in this PostgreSQL, not in SQLite."
    )

    tenants: Table[dict[TenantName, TenantSettings]] = _setting({}, "One table for each tenant.")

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
