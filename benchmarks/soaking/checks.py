"""What is true of the documents, and whether a reply keeps to it.

Each state of each document holds a random code. A model may copy it wrongly or leave it out, so a
reply is also judged by its sources, its quotes and its corpus version, which no model writes.
"""

import math
import random
import re
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

FORCED_TOKENS = 16
"""The length of an answer whose model may not stop, so that a shorter one is partial."""


class Fact(NamedTuple):
    tenant: str
    path: str


@dataclass(frozen=True)
class Asked:
    server: int
    tenant: str
    at: float
    ticket: str = ""
    """A number in the question, which no other question's answer may hold."""


class Checks:
    def __init__(self, rng: random.Random) -> None:
        self.seen: Counter[str] = Counter()
        self.breaches: list[tuple[str, str]] = []
        self.tickets: set[str] = set()
        self.outdated: dict[tuple[int, str], float] = {}
        """Since when a server must not use a code or a corpus version."""
        self.purged: dict[str, list[tuple[float, float]]] = {}
        """When each purge of a tenant began and ended."""
        self._rng = rng
        self._facts: dict[str, Fact] = {}
        self._owners: dict[str, str] = {}
        self._codes: dict[tuple[str, Fact], str] = {}

    def breach(self, kind: str, detail: object) -> None:
        if all(kind != earlier for earlier, _ in self.breaches):
            print(f"The first {kind}: {detail}", file=sys.stderr)
        self.breaches.append((kind, str(detail)))

    def require(self, holds: object, kind: str, detail: object) -> None:
        if not holds:
            self.breach(kind, detail)

    def new_code(self, fact: Fact) -> str:
        while (code := str(self._rng.randrange(10**5, 10**6))) in self._facts:
            pass
        self._facts[code] = fact
        return code

    def corpus(self, asked: Asked, version: str) -> None:
        owner = self._owners.setdefault(version, asked.tenant)
        self.require(owner == asked.tenant, "leaked corpus", (asked, version))
        self.require(not self._is_stale(asked, version), "stale corpus", (asked, version))

    def words(self, asked: Asked, place: str, text: str, version: str | None = None) -> None:
        for number in re.findall(r"\d{6,}", text):
            is_anothers = number in self.tickets and number != asked.ticket
            self.require(not is_anothers, "leaked question", (asked, text))
            if (fact := self._facts.get(number)) is None:
                continue
            self.seen[f"code in a {place}"] += 1
            self.require(fact.tenant == asked.tenant, f"leaked {place}", (asked, text))
            self.require(not self._is_stale(asked, number), f"stale {place}", (asked, text))
            if version:
                code = self._codes.setdefault((version, fact), number)
                self.require(code == number, "two texts under one version", (asked, text))

    def answer(self, asked: Asked, text: str, cag: dict[str, Any]) -> None:
        self.corpus(asked, cag["corpus"])
        self.words(asked, "text", text, cag["corpus"])
        for source in cag["sources"]:
            self.words(asked, "source", source["text"], cag["corpus"])
        for each in cag["citations"]:
            self.seen["quote"] += 1
            is_there = each["quote"] in cag["sources"][each["source"]]["text"]
            self.require(is_there, "quote not in its source", (text, cag))
            self.require(each["end"] <= len(text), "partial answer, by its citations", (text, cag))

    def length(self, text: str, text_tokens: int, written: int, *, is_forced: bool) -> None:
        """A text may be spelt in somewhat fewer tokens than the model took."""
        self.require(text_tokens >= 0.75 * written - 2, "partial text", (text, written))
        self.require(not is_forced or written == FORCED_TOKENS, "partial answer", (text, written))

    def hit(self, asked: Asked, created_by: float) -> None:
        for began, ended in self.purged.get(asked.tenant, ()):
            self.require(not (created_by < began and ended < asked.at), "outlived a purge", asked)

    def _is_stale(self, asked: Asked, code_or_version: str) -> bool:
        return self.outdated.get((asked.server, code_or_version), math.inf) < asked.at
