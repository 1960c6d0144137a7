"""Files that are text already. They reach the model as written, less what no reader sees."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress

import chardet

from cagserver.documents.conversion import PICTURES, Conversion, Unreadable
from cagserver.documents.filetypes import JSON, MARKDOWN, TABLES
from cagserver.documents.formats.markdown import table

# What editors and spreadsheets save. Rarer encodings would only win on short texts, by chance.
_ENCODINGS = (
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("koi8-r", "iso8859-2", "utf-8", "utf-8-sig", "ascii"),
)
_CERTAIN = 0.8
"""chardet's least confidence in Unicode or a declared encoding. Below it lie its guesses."""
_MARKUP = re.compile(r"<!--|<script|<style|<img|!\[", re.I)
# Google Docs and others export a picture as megabytes of text that no reader sees.
_EMBEDDED_PICTURE = re.compile(r"(?<=data:image/)[\w.+-]{1,20};base64,[A-Za-z0-9+/=]{200,}")
# What is never closed matches to the end and stays, so that no text is searched twice.
_CODE_OR_MARKUP = re.compile(
    r"(`++)(?:.*?\1)?|\\[<!]|<!--.*?(?:(?P<comment>-->)|\Z)"
    r"|<(script|style)[\s>].*?(?:(?P<tag></\3\s*>)|\Z)|(?P<picture>!\[|<img\s)",
    re.S | re.I,
)
_RST_COMMENT = re.compile(
    r"^\.\.(?:[ \t]+(?![\w:.+-]+ ?::|[_\[|\s]).*|(?=[ \t]*\n[ \t]+\S)[ \t]*)(?:\n+[ \t]+.*)*", re.M
)
_RST_TITLE = re.compile(
    r"(?:\A|(?<=\n\n))(?:([=~^\"'*+#-])\1{2,}\n *)?(\S.*)\n([=~^\"'*+#-])\3{2,}$", re.M
)
# An escaped backslash, or escapes beyond ASCII: a surrogate pair or one character.
_JSON_ESCAPE = re.compile(
    r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u(?!00[0-9]|d[89a-f])[0-9a-f]{4}", re.I
)


def convert_text(data: bytes, suffix: str) -> Conversion:
    decoded = decode(data)
    text, lost = decoded.text.replace("\r\n", "\n").replace("\r", "\n"), None
    if text.startswith("version https://git-lfs."):
        raise Unreadable("a Git LFS pointer, not the file; run git lfs pull")
    if re.match(r"-----BEGIN [A-Z ]*PRIVATE KEY", text):
        raise Unreadable("a private key; move it out of the knowledge base")
    if suffix in MARKDOWN:
        text, lost = _visible_markdown(text)
    elif suffix in TABLES:
        text = _delimited(text)
    elif suffix in JSON:
        text = _JSON_ESCAPE.sub(_unescape, text)
    elif suffix == ".rst":
        text = _restructured(text)
    return Conversion.of([text], [decoded.reason, lost])


def decode(data: bytes) -> Conversion:
    """Has a reason if the encoding is a guess, which no amount of text makes safe."""
    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        include_encodings=_ENCODINGS,
        compat_names=False,
    )
    # Most legacy files are Windows-1252, and a few accents are little evidence to the contrary.
    best = max(guesses, key=lambda each: each["confidence"] * (1 + (each["encoding"] == "cp1252")))
    try:
        text = data.decode(best["encoding"] or "")
    except (LookupError, UnicodeDecodeError):
        raise Unreadable("not text in a known encoding; save it as UTF-8") from None
    doubt = f"its encoding is guessed as {best['encoding']}; to be sure, save it as UTF-8"
    return Conversion(text, reason=doubt if data and best["confidence"] < _CERTAIN else None)


def _visible_markdown(text: str) -> tuple[str, str | None]:
    """The text without comments and scripts, unless they are quoted as code; and its loss."""
    if not _MARKUP.search(text):
        return text, None
    from markdown_it import MarkdownIt

    lost = None

    def visible(match: re.Match[str]) -> str:
        nonlocal lost
        if match["picture"]:
            lost = PICTURES
        return "" if match["comment"] or match["tag"] else match[0]

    text = _EMBEDDED_PICTURE.sub("...", text)
    lines = [f"{line}\n" for line in text.split("\n")]
    for token in MarkdownIt().disable("inline").parse(text):
        if token.map and token.type in ("html_block", "inline"):
            start, end = token.map
            block = _CODE_OR_MARKUP.sub(visible, "".join(lines[start:end]))
            lines[start:end] = [block] + [""] * (end - start - 1)
    return "".join(lines).removesuffix("\n"), lost


def _delimited(text: str) -> str:
    """A table, perhaps below a title and an empty line. Otherwise the lines as they are."""
    declared = re.match(r'"?sep=(.)"?\n', text)
    body, delimiters = (text[declared.end() :], declared[1]) if declared else (text, "\t;,|")
    if whole := _regular_table(body, delimiters):
        return whole
    title, _, rest = body.partition("\n\n")
    return f"{title}\n\n{below}" if (below := _regular_table(rest, delimiters)) else body


def _regular_table(text: str, delimiters: str) -> str | None:
    """If a delimiter gives all rows one width. The header needs a letter: 1,200 may be one cell."""

    def rows(delimiter: str) -> Iterator[list[str]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        return (row for row in reader if "".join(row).strip())

    for delimiter in delimiters:
        with suppress(csv.Error, ValueError):
            header = next(rows(delimiter), [])
            is_header = len(header) > 1 and any(map(str.isalpha, "".join(header)))
            if is_header and all(len(row) == len(header) for row in rows(delimiter)):
                return table(rows(delimiter))
    return None


def _restructured(text: str) -> str:
    """Only titles and comments change, so no directive's content can be lost."""
    levels: dict[tuple[str, str], int] = {}

    def heading(match: re.Match[str]) -> str:
        level = levels.setdefault((match[1], match[3]), len(levels) + 1)
        return f"{'#' * min(level, 6)} {match[2]}"

    return _RST_TITLE.sub(heading, _RST_COMMENT.sub("", text))


def _unescape(match: re.Match[str]) -> str:
    with suppress(ValueError):
        if match[0] != "\\\\":
            return str(json.loads(f'"{match[0]}"'))
    return match[0]
