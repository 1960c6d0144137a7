"""The kinds of value that settings take: how each may be written, and what is refused."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, SecretStr

from cagserver.keys import is_sendable
from cagserver.remotes import Remote, is_remote, parse_remote


def _as_list(value: Any) -> Any:
    """One value stands for a list of one; a variable spells a longer list as JSON."""
    if isinstance(value, str) and re.match(r'\[\s*(\]|\{?\s*")', value):
        return json.loads(value)
    if isinstance(value, str) and "," in value:
        raise ValueError('a comma may be part of one value or part two; write a list: ["a", "b"]')
    return [value] if isinstance(value, str | Path) else value


def _as_table(value: Any) -> Any:
    """A variable spells a table as JSON."""
    return json.loads(value) if isinstance(value, str) else value


def as_path(value: Any) -> Any:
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
    return parse_remote(str(value)) if is_remote(value) else Path(as_path(_as_typed(value)))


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


def revealed(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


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
Place = Annotated[Path, BeforeValidator(as_path), BeforeValidator(_as_typed)]
Entry = Annotated[Path | Remote, PlainValidator(_as_entry)]
Pattern = Annotated[re.Pattern[str], BeforeValidator(_as_regex)]
Glob = Annotated[str, AfterValidator(_as_glob)]
Origin = Annotated[str, AfterValidator(lambda origin: origin.lower().rstrip("/"))]
Secret = Annotated[SecretStr, BeforeValidator(_stripped), Field(min_length=1)]
ApiKey = Annotated[Secret, AfterValidator(_sendable)]
Word = Annotated[str, BeforeValidator(_stripped), Field(min_length=1)]
TenantName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Color = Annotated[str, AfterValidator(_as_color)]
Issuer = Annotated[Word, AfterValidator(_as_issuer)]
BaseUrls = Annotated[dict[str, str], BeforeValidator(_as_base_urls)]
Table = Annotated[T, BeforeValidator(_as_table)]
