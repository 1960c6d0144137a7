"""Files that are text already. They reach the model as written, less what no reader sees."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from cagserver.documents.conversion import Conversion, Unreadable, reason_of
from cagserver.documents.filetypes import JSON, MARKDOWN, TABLES
from cagserver.documents.formats.encodings import decode
from cagserver.documents.formats.markdown import table
from cagserver.documents.formats.markdown_file import convert_markdown
from cagserver.documents.formats.titles import titled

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
    text = decoded.text.replace("\r\n", "\n").replace("\r", "\n")
    if text.startswith("version https://git-lfs."):
        raise Unreadable("a Git LFS pointer, not the file; run git lfs pull")
    if re.match(r"-----BEGIN [A-Z ]*PRIVATE KEY", text):
        raise Unreadable("a private key; move it out of the knowledge base")
    result = _by_suffix(text, suffix)
    return replace(result, reason=reason_of([decoded.reason, result.reason]))


def _by_suffix(text: str, suffix: str) -> Conversion:
    if suffix in MARKDOWN:
        return convert_markdown(text)
    if suffix in TABLES:
        return Conversion(_delimited(text))
    if suffix in JSON:
        return Conversion(_JSON_ESCAPE.sub(_unescape, text))
    if suffix == ".rst":
        return titled(Conversion(_restructured(text)))
    return Conversion(text)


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
