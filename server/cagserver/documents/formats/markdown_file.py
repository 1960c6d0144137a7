"""Markdown files. They stay as written, less what no reader sees, and under their title."""

import html
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace

from cagserver.documents.conversion import PICTURES, Conversion, Unreadable
from cagserver.documents.formats.front_matter import FrontMatter, split_front_matter
from cagserver.documents.formats.markdown_blocks import blocks
from cagserver.documents.formats.raised import LOWER, RAISE, levelled, shifted
from cagserver.documents.formats.titles import LONGEST_TITLE, without_marks

_MOST_LINES = 1_000_000
# Google Docs and others export a picture as megabytes of text that no reader sees.
_EMBEDDED_PICTURE = re.compile(r"(?<=data:image/)[\w.+-]{1,20};base64,[A-Za-z0-9+/=]{200,}")
# What is never closed matches to the end and stays, so that no text is searched twice.
_CODE_OR_MARKUP = re.compile(
    r"(`++)(?:.*?\1)?|\\[<!]|<!--.*?(?:(?P<comment>-->)|\Z)"
    r"|(?P<note>^\[[^\[\]\n]{0,20}\]: (?:#|<>) [(\"'][^\n]*)"  # as in [//]: # (a comment)
    r"|<(script|style)[\s>].*?(?:(?P<tag></\4\s*>)|\Z)|(?P<picture>!\[|<img\s)"
    r"|<(?P<shift>su[pb])(?:\s[^<>]{0,200})?>(?P<shifted>[^\n]{0,200}?)</(?P=shift)>",
    re.S | re.I | re.M,
)
_TAG = re.compile(r"</?[a-z][^<>]*>", re.I)
_EXPLICIT_ID = re.compile(r" ?\\?\{(?::|/\*)? ?#([^\s{}]++)[^{}\n]*+\}(?=[ \t]*$)", re.M)
_NAMED_LINK = re.compile(r"""<a\s+(?:id|name)=["']([^"'<>]+)""")


@dataclass(frozen=True)
class _Section:
    """A heading as it is written, and all up to the next. Level 0 is what precedes the first."""

    level: int
    heading: str
    body: str
    fragment: str = ""

    @property
    def line(self) -> str:
        """The heading without the marks that make it one."""
        line = self.heading.strip().partition("\n")[0]
        return re.sub(r"^#+\s*|\s#+$", "", line).strip()

    @property
    def title(self) -> str:
        return html.unescape(without_marks(_TAG.sub("", self.line)))


_NOTHING = _Section(0, "", "")


def convert_markdown(source: str) -> Conversion:
    if (lines := source.count("\n")) > _MOST_LINES:
        raise Unreadable(f"has {lines:,} lines, over {_MOST_LINES:,}; split it")
    front, body = split_front_matter(source)
    visible = _visible(body if body == source else body.lstrip("\n"))
    sections = _with_fragments(_sections(visible.text))
    title = front.title or _own_title(sections)
    sections = _under_title(sections, front)
    anchors, offset = [], 0
    for section in sections:
        if section.fragment:
            anchors.append((offset, section.fragment))
        offset += len(section.heading) + len(section.body)
    text = "".join(section.heading + section.body for section in sections)
    return replace(
        visible, text=text, title=title[:LONGEST_TITLE], url=front.url, anchors=tuple(anchors)
    )


def _visible(text: str) -> Conversion:
    """Without comments and scripts, and with raised text on the line, unless they are code."""
    if not any(mark in text for mark in ("<", "![", "]: # ")):
        return Conversion(text)
    lost = None

    def visible(match: re.Match[str]) -> str:
        nonlocal lost
        if match["picture"]:
            lost = PICTURES
        if match["shift"]:
            return _shifted(match["shifted"], match["shift"].lower())
        return "" if match["comment"] or match["note"] or match["tag"] else match[0]

    text = _EMBEDDED_PICTURE.sub("...", text)
    pieces, position = [], 0
    for start, end, _ in blocks(text):
        pieces += [text[position:start], _CODE_OR_MARKUP.sub(visible, text[start:end])]
        position = end
    return Conversion(levelled("".join([*pieces, text[position:]])), reason=lost)


def _shifted(markdown: str, tag: str) -> str:
    text = html.unescape(_TAG.sub("", markdown))
    if link := re.fullmatch(r"\[+([^\[\]]+)\]+\(#[^()]*\)", text):
        text = f"[{link[1]}]"
    elif "href" in markdown and text.isalnum():
        text = f"[{text}]"
    return shifted(text, RAISE if tag == "sup" else LOWER)


def _sections(text: str) -> list[_Section]:
    headings = [block for block in blocks(text) if block.level]
    starts = [*(heading.start for heading in headings), len(text)]
    return [
        _Section(0, "", text[: starts[0]]),
        *(
            _Section(level, text[start:end], text[end:following])
            for (start, end, level), following in zip(headings, starts[1:], strict=True)
        ),
    ]


def _with_fragments(sections: list[_Section]) -> list[_Section]:
    """Each heading gets the id written after it, or else the one that GitHub would give it."""
    result, seen = sections[:1], Counter[str]()
    for section in sections[1:]:
        if explicit := _EXPLICIT_ID.search(section.heading) or _NAMED_LINK.search(section.heading):
            heading = _EXPLICIT_ID.sub("", section.heading)
            result.append(replace(section, heading=heading, fragment=explicit[1]))
            continue
        slug = "".join(filter(_is_in_slug, section.title.lower())).replace(" ", "-")
        result.append(replace(section, fragment=f"{slug}-{seen[slug]}" if seen[slug] else slug))
        seen[slug] += 1
    return result


def _is_in_slug(character: str) -> bool:
    return character in " -_" or unicodedata.category(character).startswith(("L", "M", "Nd"))


def _own_title(sections: list[_Section]) -> str:
    """The first heading, if it is of the first level or opens the text."""
    preamble, *headed = sections
    return headed[0].title if headed and (headed[0].level == 1 or not preamble.body.strip()) else ""


def _under_title(sections: list[_Section], front: FrontMatter) -> list[_Section]:
    """With the title as the one heading of the first level, so that every passage is under it."""
    preamble, *headed = sections
    title = without_marks(front.title).casefold()
    own = _own_title(sections).casefold()[: 2 * LONGEST_TITLE]
    repeats = re.search(rf"(?<!\w){re.escape(title)}(?!\w)", own)
    if (repeats or not title) and headed and not preamble.body.strip():
        first = headed.pop(0)
        first = _at_level(first, 1) if title else first
    elif title:
        first, preamble = _Section(1, f"# {front.title}\n", f"\n{preamble.body}"), _NOTHING
    else:
        first, preamble = preamble, _NOTHING
    if front.facts:
        gap = "\n" * bool(first.heading) * (1 if first.heading.endswith("\n") else 2)
        first = replace(first, body=f"{gap}{front.facts}\n\n" + first.body.lstrip("\n"))
    if title and any(section.level == 1 for section in headed):
        headed = [_at_level(section, min(section.level + 1, 6)) for section in headed]
    return [preamble, first, *headed]


def _at_level(section: _Section, level: int) -> _Section:
    return replace(section, level=level, heading=f"{'#' * level} {section.line}\n")
