"""Stand-ins that keep users' text away from a chat template.

Templates look for commands such as `/think` in a text, and cut parts out of it. So they get
placeholders, and the texts go in afterwards.
"""

import json
import re
import secrets
from typing import Any

_MARK = f"text{secrets.token_hex(8)}"
_PLACEHOLDER = re.compile(
    rf"""{_MARK}t(?P<text>\d+)n|(?P<quote>["'])?{_MARK}v(?P<value>\d+)n(?(quote)(?P=quote))"""
)


class Placeholders:
    """Those of one rendering."""

    def __init__(self) -> None:
        self._texts: list[str] = []

    def text(self, whole: str) -> str:
        """The white space around it stays, for the template to trim or keep."""
        text = whole.strip()
        return whole.replace(text, self._add("t", text), 1) if text else whole

    def value(self, value: Any) -> Any:
        """A JSON value of the same shape, with a placeholder for each string and key."""
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return self._add("v", value) if isinstance(value, str) else value

    def are_all_in(self, frame: str) -> bool:
        found = {each["text"] or each["value"] for each in _PLACEHOLDER.finditer(frame)}
        return len(found) == len(self._texts)

    def fill(self, frame: str) -> str:
        return _PLACEHOLDER.sub(self._original, frame)

    def _add(self, kind: str, text: str) -> str:
        self._texts.append(text)
        return f"{_MARK}{kind}{len(self._texts) - 1}n"

    def _original(self, found: re.Match[str]) -> str:
        """A value that the template has put in quotes is escaped, as JSON or Python would."""
        text = self._texts[int(found["text"] or found["value"])]
        if found["quote"] == '"':
            return json.dumps(text, ensure_ascii=False)
        return repr(text) if found["quote"] else text
