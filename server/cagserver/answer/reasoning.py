"""Parts a thinking model's leading <think> block from its answer, as the text streams in."""

from typing import Literal

from cagserver.events import Delta

OPEN, CLOSE = "<think>", "</think>"


class ReasoningSplitter:
    def __init__(self, already_open: bool) -> None:
        self._place: Literal["start", "thinking", "gap", "answer"] = (
            "thinking" if already_open else "start"
        )
        self._held = ""

    def feed(self, text: str) -> list[Delta]:
        if self._place == "answer":
            return [Delta(text)] if text else []
        text, self._held = self._held + text, ""
        if self._place == "thinking":
            return self._think(text)
        bare = text.lstrip()
        if self._place == "start" and bare.startswith(OPEN):
            self._place = "thinking"
            return self._think(bare.removeprefix(OPEN))
        if self._place == "start" and OPEN.startswith(bare):
            self._held = text
            return []
        if not bare:
            return []
        opening = bare if self._place == "gap" else text
        self._place = "answer"
        return [Delta(opening)]

    def flush(self) -> list[Delta]:
        if not self._held:
            return []
        return [Delta(reasoning=self._held) if self._place == "thinking" else Delta(self._held)]

    def _think(self, text: str) -> list[Delta]:
        thought, closed, rest = text.partition(CLOSE)
        if closed:
            self._place = "gap"
        elif (cut := thought.rfind("<")) >= 0 and CLOSE.startswith(thought[cut:]):
            thought, self._held = thought[:cut], thought[cut:]
        return ([Delta(reasoning=thought)] if thought else []) + (self.feed(rest) if closed else [])
