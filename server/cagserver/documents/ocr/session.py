"""The OCR of one file, in the converter's process. `jobs` is the other end."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cagserver.documents.ocr.scans import MOST_PAGES, Scan

if TYPE_CHECKING:
    from PIL.Image import Image


class Session:
    def __init__(self, known: list[str] | None, ask: Callable[[object], Any]) -> None:
        """`known` are the file's first scans. If it is None, all are postponed."""
        self.postponed = 0
        self.digests: list[str] = []
        self._known, self._ask = known, ask
        self._count = 0

    def recognize(self, picture: Callable[[], "Image"], only_text: bool) -> Scan:
        self._count += 1
        if self._count > MOST_PAGES:
            return Scan("too many")
        if self._known is None:
            self.postponed += 1
            return Scan("waiting")
        if self._count <= len(self._known):
            scan = Scan.from_json(self._known[self._count - 1])
        else:
            image = picture()
            try:
                scan = self._read(image, only_text)
            except Exception as error:  # the engine's fault, which must not be cached as the file's
                raise SystemExit(1) from error
            self._ask({"scan": scan.to_json(), "digest": scan.digest})
        self.digests += [scan.digest] if scan.digest else []
        return scan

    def _read(self, picture: "Image", only_text: bool) -> Scan:
        import numpy as np

        from cagserver.documents.ocr.recognition import recognize
        from cagserver.documents.ocr.triage import is_mostly_text

        pixels = np.array(picture)
        if only_text and not is_mostly_text(pixels):
            return Scan("empty")
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()
        if stored := self._ask({"find": digest}):
            return Scan.from_json(stored)
        return replace(recognize(pixels, lambda: self._ask({"pause": True})), digest=digest)
