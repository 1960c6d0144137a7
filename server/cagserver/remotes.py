"""The entries of `kb` that are not folders: git repositories, web sites and rclone remotes.

No message here quotes an entry: in a malformed one, any part may be the password.
"""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

_FORMS = "https://HOST/PATH, git+https://HOST/REPOSITORY, git+ssh://… or rclone:REMOTE:PATH"
_MALFORMED = "the URL is malformed. In a password, write @ as %40, / as %2F, # as %23 and ? as %3F"
_REMOTE = re.compile(r"\s*([a-z][a-z0-9+.-]+://|git\+[a-z]+:|rclone:|git@[\w.-]+:)", re.I)
_SHORTEST_SECRET = 5
"""Shorter values, such as the user `git`, stand in a message by chance."""
_GIT_SCHEMES = ("https", "http", "ssh", "file", "git")
_REF = re.compile(r"(?![-+/])(?!.*\.\.)[^\s~^:?*\[\\]+")
# A name or :backend, then perhaps options, whose values may be quoted and so hold colons.
_RCLONE = re.compile(r"""(:?\w[\w.+@ -]*)(,(?:"[^"]*"|'[^']*'|[^:"'])*)?:(.*)""")
_RCLONE_VALUE = re.compile(r"""=(?:"([^"]*)"|'([^']*)'|([^,]*))""")
_RCLONE_OPTION = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,"'])+""")
_CREDENTIAL = re.compile(
    r".*(token|secret|pass|password|signature|credentials?|(api|access|account).?key(_id)?)"
    r"|key|auth|jwt|expires|sig|s[etv]|x-(amz|goog)-.*",
    re.I,
)
"""Names of parameters and options that say who asks. Any other may say what is read."""
_NO_PASSWORD = ("", "x", "x-oauth-basic")
"""With these, the user is a token."""
_HOST_AFTER_AT = re.compile(
    r"@(localhost|[\w.-]+\.[a-z]{2,}|[\d.]{7,}(?=[:/]))(:\d+)?([/?#]|$)|@.*\.git\b", re.I
)


@dataclass(frozen=True)
class Remote:
    kind: Literal["git", "web", "rclone"]
    name: str
    """What its documents' paths begin with, when a tenant has several entries."""
    shown: str
    """The entry without its credentials."""
    address: str = field(repr=False)
    """For its connector. A URL holds no `user`, `password` or `query`."""
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    ref: str = ""
    subdirectory: str = ""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    options: tuple[str, ...] = field(default=(), repr=False)
    """Those of rclone, each as `name=value`."""

    def __str__(self) -> str:
        return self.shown

    @property
    def id(self) -> str:
        """Names its local folder. A new password or token keeps that, and another user does not."""
        place = self.shown if self.kind == "rclone" else self.address
        user = "" if self.password.lower() in _NO_PASSWORD else self.user
        pairs = (*self.query.split("&"), *self.options)
        choices = [p for p in pairs if p and not _CREDENTIAL.fullmatch(p.partition("=")[0].strip())]
        parts = (self.kind, place, user, choices, self.ref, self.subdirectory)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]

    def redact(self, text: str) -> str:
        """For what a program or a server has said."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        text = re.sub(r"""(://[^\s?]*)\?[^\s"']+""", r"\1?***", text)
        return re.sub(r"(?<=://)[^\s/]+@", "", text)


def is_remote(entry: object) -> bool:
    return isinstance(entry, str) and bool(_REMOTE.match(entry))


def parse_remote(entry: str) -> Remote:
    """Raises `ValueError` with the fix."""
    entry = entry.strip()
    if re.search(r"[\x00-\x1f\x7f]", unquote(entry)):
        raise ValueError("the URL holds a control character")
    scheme, _, rest = entry.partition(":")
    match scheme.lower().split("+"):
        case ["rclone"]:
            return _rclone(rest)
        case ["http" | "https"]:
            return _web(_split(entry))
        case ["git", transport] if transport in _GIT_SCHEMES:
            return _git(_split(entry[len("git+") :]))
    if scheme.startswith("git@"):
        raise ValueError("write a repository over SSH as git+ssh://git@HOST/OWNER/REPOSITORY.git")
    raise ValueError(f"an entry is a folder, {_FORMS}")


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port, (parts.hostname or "").encode("idna")
    except ValueError:
        raise ValueError(_MALFORMED) from None
    # ssh would take a host or a user that starts with a dash for an option.
    is_host = re.fullmatch(r"[\w:][\w.:-]*", parts.hostname or "") and parts.netloc[-1] != ":"
    is_local = parts.scheme == "file" and not parts.netloc and parts.path.startswith("/")
    if not (is_host or is_local) or (parts.scheme == "ssh" and unquote(parts.netloc)[:1] == "-"):
        raise ValueError(_MALFORMED)
    if parts.scheme.startswith("http") and _ends_in_the_password(parts):
        raise ValueError(
            f"{_MALFORMED}. If it has none, write @ as %40, or end a repository with .git"
        )
    return parts


def _ends_in_the_password(parts: SplitResult) -> bool:
    """Whether the seeming host may be the start of credentials with /, ? or # in them."""
    rest = parts.path + ("" if parts.path else parts.query) + parts.fragment
    if rest.partition("@")[0].rstrip("/").endswith(".git"):
        return False
    is_odd_host = not re.search(r"[.:]|^localhost$", parts.hostname or "")
    return bool(_HOST_AFTER_AT.search(rest) or (is_odd_host and re.search("@.*/", rest)))


def _credentials(parts: SplitResult) -> tuple[str, str, tuple[str, ...]]:
    """The user counts as a secret, since a token often stands in its place."""
    written = (parts.username or "", parts.password or "")
    user, password = map(unquote, written)
    return user, password, (*written, user, password)


def _web(parts: SplitResult) -> Remote:
    if parts.path.rstrip("/").endswith(".git") or ".git@" in parts.path:
        raise ValueError(f"for a git repository, start the URL with git+{parts.scheme}://")
    user, password, secrets = _credentials(parts)
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path or '/'}"
    values = [pair.partition("=")[2] or pair for pair in parts.query.split("&")]
    secrets += (*values, *map(unquote, values))
    name = parts.hostname or ""
    return Remote("web", name, address, address, user, password, parts.query, secrets=secrets)


def _git(parts: SplitResult) -> Remote:
    path, at, ref = parts.path.partition("@")
    options = parse_qs(parts.fragment.replace("+", "%2B"), keep_blank_values=True)
    subdirectory = options.pop("subdirectory", [""])[-1].strip("/").removeprefix("./")
    if options or parts.query or not path.strip("/"):
        raise ValueError(
            "write a repository as git+URL, then perhaps @BRANCH and #subdirectory=DIR"
        )
    if at and not _REF.fullmatch(ref := unquote(ref)):
        raise ValueError("what follows the @ must be a branch, a tag or a commit")
    if subdirectory and {"", ".", ".."} & set(subdirectory.split("/")):
        raise ValueError("subdirectory must be a path within the repository, such as docs/hr")
    user, password, secrets = _credentials(parts)
    place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    shown = f"git+{place}{at}{ref}" + (subdirectory and f"#subdirectory={subdirectory}")
    name = unquote(path).removesuffix("/").removesuffix(".git").rstrip("/").rpartition("/")[2]
    if parts.scheme.startswith("http"):
        return Remote("git", name, shown, place, user, password, "", ref, subdirectory, secrets)
    if password:
        raise ValueError("only git+https takes a password. For SSH, give this machine a key")
    address = f"{parts.scheme}://{parts.netloc}{path}"
    return Remote("git", name, shown, address, ref=ref, subdirectory=subdirectory)


def _rclone(address: str) -> Remote:
    if not (match := _RCLONE.fullmatch(address)):
        raise ValueError("write it as rclone:REMOTE:PATH. `rclone listremotes` shows the remotes")
    remote, options, path = match.groups("")
    may_be_cut = ":" in path or path.startswith("//")
    if re.search(r"://|,\s*\w+=", path) or (may_be_cut and options[-1:] not in ("", "'", '"')):
        raise ValueError(
            "put each option's value in quotes and the path last, as in "
            "rclone::webdav,url='https://HOST':PATH. Or make a remote with `rclone config`"
        )
    name = path.rstrip("/").rpartition("/")[2] or remote.lstrip(":")
    secrets = tuple("".join(value) for value in _RCLONE_VALUE.findall(options))
    shown, each = f"rclone:{remote}:{path}", tuple(_RCLONE_OPTION.findall(options))
    return Remote("rclone", name, shown, address, secrets=(*secrets, options), options=each)
