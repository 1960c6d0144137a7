"""Files that are text already. They reach the model as written, less what no reader sees."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from cagserver.knowledge.reading.conversion import Unreadable
from cagserver.knowledge.reading.filetypes import JSON, MARKDOWN, TABLES
from cagserver.knowledge.reading.formats.markdown import table

# What editors and spreadsheets save. Rarer encodings would only win on short texts, by chance.
_ENCODINGS = (
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("koi8-r", "iso8859-2", "utf-8"),
)
_UNSEEN_HTML = re.compile(r"<!--|<script|<style", re.I)
# What is never closed matches to the end and stays, so that no text is searched twice.
_CODE_OR_UNSEEN = re.compile(
    r"(`++)(?:.*?\1)?|\\<|<!--.*?(?:(?P<comment>-->)|\Z)"
    r"|<(script|style)[\s>].*?(?:(?P<tag></\3\s*>)|\Z)",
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


def convert_text(data: bytes, suffix: str) -> str:
    text = re.sub(r"\r\n?", "\n", decode(data))
    if text.startswith("version https://git-lfs."):
        raise Unreadable("a Git LFS pointer, not the file; run git lfs pull")
    if re.match(r"-----BEGIN [A-Z ]*PRIVATE KEY", text):
        raise Unreadable("a private key; move it out of the knowledge base")
    if suffix in MARKDOWN:
        return _visible_markdown(text)
    if suffix in TABLES:
        return _delimited(text)
    if suffix in JSON:
        return _JSON_ESCAPE.sub(_unescape, text)
    return _restructured(text) if suffix == ".rst" else text


def decode(data: bytes) -> str:
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
        _refuse_broken_utf8(data)
    readings = list(_likely_readings(data))
    if not readings or "\0" in readings[0]:
        raise Unreadable("not text: it has NUL bytes or an unknown encoding; save it as UTF-8")
    for rival in readings[1:]:
        lines = zip(readings[0].split("\n"), rival.split("\n"), strict=False)
        for number, (ours, theirs) in enumerate(lines, 1):
            if ours != theirs:
                raise Unreadable(
                    f"the encoding is ambiguous: line {number} may be {ours[:60]!r} "
                    f"or {theirs[:60]!r}; save it as UTF-8"
                )
    return readings[0]


def _likely_readings(data: bytes) -> Iterator[str]:
    """The likeliest first. chardet ranks short texts far better than charset-normalizer does."""
    import chardet

    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data),
        include_encodings=_ENCODINGS,
        compat_names=False,
    )
    scores = {guess["encoding"]: guess["confidence"] for guess in guesses if guess["encoding"]}
    # Most legacy files are Windows-1252, and a few accents are little evidence to the contrary.
    if "cp1252" in scores:
        scores["cp1252"] *= 2
    best = max(scores.values(), default=0)
    for encoding in sorted(scores, key=scores.__getitem__, reverse=True):
        if scores[encoding] >= 0.9 * best - (0.015 if encoding == "cp1252" else 0):
            with suppress(UnicodeDecodeError):
                yield data.decode(encoding).removeprefix("\ufeff")


def _refuse_broken_utf8(data: bytes) -> None:
    """One stray byte would otherwise turn every accent in the file into two wrong letters."""
    text = data.decode(errors="replace")
    broken = text.count("\ufffd")
    if len(re.findall(r"[\xa0-\xff\u2010-\u20ac]", text)) >= broken or (
        len(re.findall(r"[^\0-\x7f\ufffd]", text)) >= 5 * broken
    ):
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise Unreadable(f"UTF-8 mixed with another encoding on line {line}; correct that line")


def _visible_markdown(text: str) -> str:
    """Without comments and scripts, except where they are quoted as code."""
    if not _UNSEEN_HTML.search(text):
        return text
    from markdown_it import MarkdownIt

    lines = [f"{line}\n" for line in text.split("\n")]
    for token in MarkdownIt().disable("inline").parse(text):
        if token.map and token.type in ("html_block", "inline"):
            start, end = token.map
            block = _CODE_OR_UNSEEN.sub(
                lambda match: "" if match["comment"] or match["tag"] else match[0],
                "".join(lines[start:end]),
            )
            lines[start:end] = [block] + [""] * (end - start - 1)
    return "".join(lines).removesuffix("\n")


def _delimited(text: str) -> str:
    """A table if one delimiter gives all rows the same width. Otherwise the lines as they are."""
    declared = re.match(r'"?sep=(.)"?\n', text)
    body = text[declared.end() :] if declared else text
    for delimiter in declared[1] if declared else "\t;,|":
        with suppress(csv.Error, ValueError):
            reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True)
            rows = [row for row in reader if "".join(row).strip()]
            if rows and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows):
                return table(rows)
    return body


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
