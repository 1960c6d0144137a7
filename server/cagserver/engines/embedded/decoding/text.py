"""Tokens to streamed text, which never splits a character or shows part of a stop string."""

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(
        self, tokenizer: Tokenizer, stops: tuple[str, ...], spells_special_tokens: bool = False
    ) -> None:
        self._skips_special = not spells_special_tokens
        self._tokenizer = tokenizer
        self._stops = [stop for stop in stops if stop]
        # A token's text can depend on the one before, so decoded tokens stay as context.
        self._tokens: list[int] = []
        self._context_tokens = 0
        self._decoded = 0
        self._held = ""
        self.stopped_at: str | None = None

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        self._tokens.append(token)
        text = self._decode()
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._decoded :]
        self._decoded += len(fresh)
        if fresh and whole == text:
            del self._tokens[: self._context_tokens]
            self._context_tokens = len(self._tokens)
            self._decoded = len(self._decode())
        return self._release(fresh)

    def flush(self) -> str:
        """What was held back, less a character that the answer's end has cut short."""
        held, self._held = self._held, ""
        return held

    def _decode(self) -> str:
        text: str = self._tokenizer.decode(self._tokens, skip_special_tokens=self._skips_special)
        return text

    def _release(self, fresh: str) -> str:
        if not self._stops:
            return fresh
        text = self._held + fresh
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            (end, self.stopped_at), self._held = min(found), ""
            return text[:end]
        starts = (at for at in range(len(text)) if self._begins_stop(text[at:]))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
