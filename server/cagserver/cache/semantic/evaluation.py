"""How well the matcher does on labelled pairs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cagserver.cache.semantic.glossary import Glossary
from cagserver.cache.semantic.matcher import Matcher


@dataclass
class PairReport:
    same: int = 0
    different: int = 0
    missed: list[tuple[str, str]] = field(default_factory=list)
    false_hits: list[tuple[str, str]] = field(default_factory=list)

    @property
    def hits(self) -> int:
        """The pairs that are the same and matched."""
        return self.same - len(self.missed)

    @property
    def recall(self) -> float:
        return self.hits / self.same if self.same else 0.0

    @property
    def false_hit_rate(self) -> float:
        return len(self.false_hits) / self.different if self.different else 0.0


def evaluate_pairs(
    matcher: Matcher, pairs: Iterable[tuple[str, str, bool]], glossary: Glossary
) -> PairReport:
    """Ask each pair's second question of a cache that holds only its first."""
    report = PairReport()
    for cached, asked, same in pairs:
        # A lone entry is always the nearest, so the search has nothing to decide.
        hit = (
            matcher.embed(cached, glossary) is not None
            and matcher.embed(asked, glossary) is not None
            and matcher.choose(asked, [cached], glossary) is not None
        )
        if same:
            report.same += 1
        else:
            report.different += 1
        if hit != same:
            (report.false_hits if hit else report.missed).append((cached, asked))
    return report
