"""The YAML or TOML at the top of a Markdown file: its title and facts, less a site's settings."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from cagserver.documents.conversion import well_formed
from cagserver.documents.formats.titles import public_url

_BLOCK = re.compile(r"\s*+(---|\+\+\+)[ \t]*\n(|.*?\n)(?:\1|\.\.\.)[ \t]*(?:\n|\Z)", re.S)
_LONGEST = 32_768
_KEY = re.compile(r"""^["']?([\w$@].{0,60}?)["']?:(?=\s)""", re.M)
_PROSE = re.compile(r"\n[^\s#\]}-]")
# An anchor can multiply without end. "#help-desk" and "!urgent" are not meant as YAML's marks.
_AS_WRITTEN = re.compile(r"[\s\[{,:]&[\w-]|[ \[,][#!]\w")
_QUOTED = re.compile(r"""(?<=: )(["'])[^"'&\n]*\1""")
_MOST_BRACKETS = 100
_URLS = ("canonical_url", "canonicalurl", "canonical", "url", "permalink", "source_url")
# Any other key may hold a fact, and stays.
_SETTING = re.compile(
    r"slug|permalink|canonical\w*|redirects?(?:_\w+)?|(?:nav|twitter)_\w+"
    r"|(?:sidebar|toc|hide|pagination|og|seo|sitemap|custom_edit)(?:_\w+)?"
    r"|(?:sidebar|book|hide|disable)(?:toc|title|menu|search\w*|hidden|collapse\w*|flat\w*|meta)"
    r"|(?:displayed|has)_(?:sidebar|children|toc)|grand_parent|link_?title|search_exclude"
    r"|no_?index|editlink|lastupdated|cascade|css_?class(?:es)?|icon|thumbnail"
    r"|(?:cover|featured|header|hero|social)_?(?:images?|icon|thumbnail)"
    r"|page_?class|breadcrumbs?|edit_ur[il]|author_profile|translationkey"
)
# These are settings only with such values: "weight: 2 kg" and "layout: Open plan" are facts.
_SETTING_BY_VALUE = re.compile(
    r"(?:weight|order|position): -?\d+|(?:draft|unlisted|hidden): false|published: true"
    r"|(?:comments|share|sharing|aside|featured|nav|navbar|footer|prev|next|math): (?:true|false)"
    r"|outline: (?:deep|false|[\d, ]+)|head: (?:meta|link|script)\b.*|output: \w+_document.*"
    r"|alias(?:es)?: [^\sA-Z/]*/\S*+(?: [^\s/]*/\S*+)*"
    r"|menus?: (?:main|docs|footer|sidebar)\b.*"
    r"|show_?\w+: (?:true|false)|type: (?:docs|page|post)|u?id: [a-z][a-z./_-]*"
    r"|(?:layout|template): [a-z.@~/]\S*|url: /\S*|robots: (?:no)?index.*|outputs: (?i:html)\b.*"
    r"|images?: .*\.(?:png|jpe?g|gif|svg|webp|avif)\b.*|search: (?:true|false|exclude:|boost:).*"
)


@dataclass(frozen=True)
class FrontMatter:
    title: str = ""
    url: str = ""
    facts: str = ""
    """A line of `key: value` for each."""


def split_front_matter(text: str) -> tuple[FrontMatter, str]:
    """Also gives the rest of the text. What only looks like front matter stays in it."""
    block = _BLOCK.match(text[:_LONGEST])
    entries = block and (_yaml if block[1] == "---" else _toml)(block[2])
    if block is None or entries is None:
        return FrontMatter(), text
    values = {_spelt(key): value for key, value in entries}
    facts = [f"{key}: {value}" for key, value in entries if value and _is_fact(_spelt(key), value)]
    url = next(filter(None, (public_url(values.get(key)) for key in _URLS)), "")
    title = " ".join(values.get("title", "").split())
    return FrontMatter(title, url, "\n".join(facts)), text[block.end() :]


def _spelt(key: str) -> str:
    return re.sub(r"[-.: ]", "_", key.lower())


def _is_fact(key: str, value: str) -> bool:
    return not (
        key == "title" or _SETTING.fullmatch(key) or _SETTING_BY_VALUE.fullmatch(f"{key}: {value}")
    )


def _yaml(source: str) -> list[tuple[str, str]] | None:
    """Key by key, so that one value with a stray colon costs nothing."""
    keys = list(_KEY.finditer(source))
    opening = source[: keys[0].start()] if keys else source
    if re.search(r"^[ \t]*+[^#\s]" if keys else r"\S", opening, re.M):
        return None
    is_spaced = opening == "\n" or "\n\n#" in source
    if is_spaced and not any(key[1] in ("title", "layout") for key in keys):
        return None  # more likely a rule, and a paragraph with a colon
    ends = [key.start() for key in keys[1:]] + [len(source)] * bool(keys)
    entries = []
    for key, end in zip(keys, ends, strict=True):
        entry, value = source[key.start() : end], source[key.end() : end].strip()
        if _PROSE.search(entry):
            return None  # or it would be dropped with a setting above it
        is_deep = entry.count("[") + entry.count("{") > _MOST_BRACKETS  # and so slow to parse
        if not (is_deep or _AS_WRITTEN.search(_QUOTED.sub("", entry))):
            with suppress(yaml.YAMLError, RecursionError, ValueError, OverflowError):
                # BaseLoader leaves NO, 1.10 and 007 as they are.
                if isinstance(mapping := yaml.load(entry, yaml.BaseLoader), dict):
                    (parsed,) = mapping.values()
                    value = well_formed(_flat(parsed))
        entries.append((key[1], value))
    return entries


def _toml(source: str) -> list[tuple[str, str]] | None:
    def entries(table: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for key, value in table.items():
            if key in ("params", "extra") and isinstance(value, dict):  # Hugo's and Zola's
                yield from entries(value)
            else:
                yield key, _flat(value)

    try:
        return list(entries(tomllib.loads(source, parse_float=str)))
    except (ValueError, RecursionError):
        return None


def _flat(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_nested(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return ", ".join(map(_nested, value))
    return str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())


def _nested(value: object) -> str:
    return f"({_flat(value)})" if isinstance(value, dict) else _flat(value)
