"""Parts a model's reasoning from its answer, as the text streams in."""

import re
from collections.abc import Callable
from functools import cache
from typing import Literal

from cagserver.prompt.events import Delta
from cagserver.prompt.output import CHANNEL, MESSAGE, MESSAGE_ENDS, START, OutputFormat

_Place = Literal["start", "opener", "header", "thinking", "gap", "answer"]
_FOR_THE_USER = re.compile(rf"{re.escape(CHANNEL)}\s*(final|commentary)")


class ReasoningSplitter:
    """Engines give text, in which a control token and a mention of one look the same.

    So a marker inside the answer counts as a mention if the documents or the messages spell it,
    which `is_quoted` tells. All reasoning comes before the answer: any that follows is left out.
    """

    def __init__(self, form: OutputFormat, is_quoted: Callable[[str], bool]) -> None:
        self._form = form
        self._is_quoted = cache(is_quoted)
        self._place: _Place = "thinking" if form.opened else "start"
        self._unread = ""
        """May be the beginning of a marker."""
        self._held = ""
        """Text whose meaning depends on what follows."""
        self._answered = False
        self._deltas: list[Delta] = []

    def feed(self, piece: str) -> list[Delta]:
        form = self._form
        *parts, tail = form.any_marker.split(self._unread + piece)
        for text, marker in zip(parts[::2], parts[1::2], strict=True):
            self._text(text)
            self._marker(marker)
        places = range(max(0, len(tail) - form.longest_marker), len(tail))
        cut = next((at for at in places if tail[at:] in form.marker_beginnings), len(tail))
        self._text(tail[:cut])
        self._unread = tail[cut:]
        return self._news()

    def flush(self) -> list[Delta]:
        self._text(self._unread)
        if self._place == "start":
            self._emit(self._held, "answer")
        elif self._place == "opener":
            self._decide_on_opener()
        return self._news()

    def _text(self, text: str) -> None:
        if not text:
            return
        if self._place in ("thinking", "answer"):
            self._emit(text, self._place)
        elif self._place == "gap":
            if text := text.lstrip():
                self._emit(text, "answer")
        else:
            self._held += text
            if self._place == "start":
                self._decide_on_start()
            elif self._place == "opener" and not self._may_be_label():
                self._decide_on_opener()

    def _marker(self, marker: str) -> None:
        if self._place == "opener":
            self._decide_on_opener()
        special = marker in self._form.special_tokens
        if self._place == "answer" and special and self._is_quoted(marker):
            self._text(marker)
            return
        steers = self._follow_channels if self._form.channels else self._follow_tags
        if not steers(marker) and (not special or self._is_quoted(marker)):
            self._text(marker)

    def _follow_tags(self, marker: str) -> bool:
        form, place = self._form, self._place
        tags, wrapper = form.reasoning_tags, form.answer_tags
        if marker == tags.opener and (place != "answer" or marker in form.special_tokens):
            if place == "gap" and self._is_quoted(marker):
                return False
            if place != "thinking":
                self._place, self._held = "opener", ""
        elif marker == tags.closer and place == "thinking":
            self._place = "answer" if self._answered else "gap"
        elif wrapper and marker == wrapper.opener and place in ("start", "gap"):
            self._place, self._held = "gap", ""
        elif wrapper and marker == wrapper.closer and place != "thinking":
            return not self._is_quoted(marker)
        else:
            return False
        return True

    def _follow_channels(self, marker: str) -> bool:
        if self._place == "start" and marker in (START, CHANNEL, MESSAGE):
            self._place = "header"
        if self._place == "header":
            header, self._held = self._held, self._held + marker
            if marker == MESSAGE:
                # A message with a recipient calls a tool, and these models are offered none.
                shown = "to=" not in header and (
                    CHANNEL not in header or _FOR_THE_USER.search(header)
                )
                self._place, self._held = "answer" if shown else "thinking", ""
        elif marker in (START, CHANNEL, *MESSAGE_ENDS):
            self._place, self._held = "header", marker
        else:
            return False
        return True

    def _decide_on_start(self) -> None:
        bare = self._held.lstrip()
        if self._form.channels and bare.startswith("to="):
            self._place = "header"
        elif bare and not (self._form.channels and "to=".startswith(bare)):
            self._emit(self._held, "answer")

    def _may_be_label(self) -> bool:
        return self._form.reasoning_tags.label[:-1].startswith(self._held)

    def _decide_on_opener(self) -> None:
        """An answer about a tag may begin with it, but goes on in the same line."""
        tags = self._form.reasoning_tags
        breaks_line = self._held.startswith(tags.label or "\n")
        if self._form.thinks or breaks_line or not self._is_quoted(tags.opener):
            self._emit(self._held.removeprefix(tags.label), "thinking")
        else:
            self._emit(tags.opener + self._held, "answer")

    def _emit(self, text: str, place: _Place) -> None:
        self._place, self._held = place, ""
        if text and place == "answer":
            self._answered = True
            self._deltas.append(Delta(text))
        elif text and not self._answered:
            self._deltas.append(Delta(reasoning=text))

    def _news(self) -> list[Delta]:
        news, self._deltas = self._deltas, []
        return news
