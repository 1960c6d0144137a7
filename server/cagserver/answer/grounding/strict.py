"""Lets an answer through sentence by sentence, as each is found to be backed."""

import re
from dataclasses import replace

from cagserver.answer.grounding.checker import MOST_CLAIMS, Checker, Exchange, Finding
from cagserver.answer.grounding.claims import BULLET, claims_in
from cagserver.errors import Unavailable

_TABLE_HEADER = re.compile(r"^\|.*\n\|[-:| ]+\n", re.MULTILINE)
_CODE_OR_EMPHASIS = re.compile(r"(```.*?(?:```|\Z)|`[^`\n]*`)|\*\*", re.DOTALL)
_NEW_SENTENCE = re.compile(r"[.!?。！？\n]\W*\w")


class StrictFilter:
    """Of the rest of an answer, only bullets, line breaks and the headers of tables get through."""

    def __init__(self, checker: Checker, exchange: Exchange) -> None:
        self._checker, self._exchange = checker, exchange
        self.findings: list[Finding] = []
        """On what was let through, with their places in it."""
        self.is_refused = False
        """The first claim is not backed, and the others only add to it."""
        self._shown = ""
        self._count = 0
        # Places in the model's text.
        self._seen = self._checked = self._released = 0

    async def release(self, text: str, *, is_whole: bool) -> str:
        """What more may be shown, now that the model has written `text`."""
        has_news, self._seen = _NEW_SENTENCE.search(text, max(0, self._seen - 8)), len(text)
        if not (has_news or is_whole) or self._count >= MOST_CLAIMS:
            return ""
        claims = await self._exchange.run(claims_in, text)
        # The last one may go on, or be joined by the next.
        claims = [c for c in (claims if is_whole else claims[:-1]) if c.start >= self._checked]
        if not claims:
            return ""
        opens, before = not self._count, len(self._shown)
        self._checked, self._count = claims[-1].end, self._count + len(claims)
        facts = [] if opens and claims[0].is_refusal else [c for c in claims if not c.is_refusal]
        findings = await self._checker.check(self._exchange, facts, opens=opens)
        if any(finding.support == "failed" for finding in findings):
            raise Unavailable("The answer could not be checked, so it is not shown. Try again.")
        self.is_refused = opens and not (findings and findings[0].support == "backed")
        for finding in findings:
            if finding.support == "backed" and not self.is_refused:
                self._show(text, finding)
        return self._shown[before:]

    def _show(self, text: str, finding: Finding) -> None:
        claim = finding.claim
        self._shown += self._gap(text, claim.start)
        start, self._released = len(self._shown), claim.end
        # A sentence may hold only one end of its emphasis.
        self._shown += _CODE_OR_EMPHASIS.sub(r"\1", text[claim.start : claim.end])
        moved = replace(claim, start=start, end=len(self._shown))
        self.findings.append(replace(finding, claim=moved))

    def _gap(self, text: str, start: int) -> str:
        line = text.rfind("\n", 0, start) + 1
        if line < self._released:
            return " "
        headers = _TABLE_HEADER.findall(text, self._released, line) if text[line] == "|" else []
        breaks = "\n\n" if headers or "\n\n" in text[self._released : line] else "\n"
        bullet = re.sub(r"\*\*|#+ ", "", found[0]) if (found := BULLET.match(text, line)) else ""
        return (breaks if self._shown else "") + "".join(headers[-1:]) + bullet
