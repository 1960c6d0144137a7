"""A model's tokenizer, made safe for text from users and documents."""

import json
import re
import secrets
from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer

_TOOL_TAG = re.compile(r"</?tool_\w+>")


class ControlSafeTokenizer:
    """Gives control tokens only where the template wrote them, never for text that spells one.

    The copy of the tokenizer inside treats control tokens as text, and knows each under a secret
    alias instead. One call then encodes the whole prompt, so spacing rules around control tokens
    work as they do in the original.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        spec = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
        controls = [
            token
            for token in spec["added_tokens"]
            # Tokens such as <think> steer the model without being marked as special.
            if token["special"]
            or (token["content"].strip() and token["content"] in template_source)
            or _TOOL_TAG.fullmatch(token["content"])
        ]
        for token in controls:
            token["special"] = True
        self._tokenizer = Tokenizer.from_str(json.dumps(spec))
        self._tokenizer.encode_special_tokens = True
        self._mark = f"\ue000{secrets.token_hex(8)}\ue001"
        self._aliases = {t["content"]: f"{self._mark}{t['id']}\ue002" for t in controls}
        self._tokenizer.add_tokens(
            [
                AddedToken(
                    self._aliases[token["content"]],
                    **{rule: token[rule] for rule in ("lstrip", "rstrip", "normalized")},
                )
                for token in controls
            ]
        )
        self._real_ids = {
            self._tokenizer.token_to_id(self._aliases[t["content"]]): t["id"] for t in controls
        }
        spellings = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(spellings)

    def steers(self, token: int) -> bool:
        return token in self._real_ids.values()

    def alias_controls(self, trusted: str) -> str:
        return self._control.sub(lambda found: self._aliases[found[0]], trusted)

    def encode(self, aliased: str) -> list[int]:
        (ids,) = self.encode_texts([aliased])
        return [self._real_ids.get(token, token) for token in ids]

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        # The batch call releases the interpreter lock, so a long text stalls nobody else.
        batch = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in batch]
