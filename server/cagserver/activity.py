"""What the server has done since it started, in numbers. It holds no question or answer."""

import math
import re
import time
from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass

from cagserver.cache.key import Key, digest
from cagserver.prompt.events import Answer, CacheResult, Start
from cagserver.prompt.question import Question

COUNTS = {
    "generations": "Answers that the engine finished, background ones included.",
    "generated_tokens": "Tokens in those answers.",
    "untrusted_answers": "Answers that were garbled, or came while the model failed its test.",
    "saved_tokens": "Answer tokens that were served without being generated.",
    "saved_seconds": "Generation time that clients were spared.",
    "stale_rejections": "Repeated questions whose answer was too old, or from another corpus.",
    "forced_misses": "Requests with Cache-Control: no-cache.",
    "early_refreshes": "Answers renewed before they expired.",
    "stamped_misses": "Misses caused only by the digits in a system message.",
    "reloads": "Reloads that succeeded, the first load included.",
    "failed_reloads": "Reloads that failed.",
}
BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, math.inf)
_DIGITS = re.compile(r"\d+")


@dataclass(slots=True)
class Served:
    at: float
    tenant: str
    cache: CacheResult
    seconds: float


class Durations:
    """A histogram without the locks of Prometheus's own, which cost a cache hit a twentieth."""

    def __init__(self) -> None:
        self.counts = [0] * len(BUCKETS)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.total += seconds


class Activity:
    def __init__(self) -> None:
        self.counts: defaultdict[str, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(COUNTS, 0)
        )
        self.requests: Counter[tuple[str, str, str]] = Counter()
        """By tenant, cache result and mode."""
        self.verdicts: Counter[tuple[str, str]] = Counter()
        """By tenant and verdict."""
        self.refusals: Counter[tuple[str, int]] = Counter()
        self.last_refused: dict[tuple[str, int], float] = {}
        """Both by tenant and HTTP status. The tenant is empty if the caller was not let in."""
        self.by_key: Counter[tuple[str, str, int]] = Counter()
        """Requests by tenant, key's name and HTTP status."""
        self.in_progress: Counter[str] = Counter()
        self.body_bytes: Counter[str] = Counter()
        """Both by tenant: the requests in progress, and the size of the large ones."""
        self.recent: deque[Served] = deque(maxlen=300)
        self.to_first_token: defaultdict[tuple[str, str], Durations] = defaultdict(Durations)
        self.to_the_end: defaultdict[tuple[str, str], Durations] = defaultdict(Durations)
        """Both by tenant and cache result."""
        self._undated: OrderedDict[str, int] = OrderedDict()

    def add(self, tenant: str, count: str, amount: float = 1) -> None:
        self.counts[tenant][count] += amount

    def answered(
        self, tenant: str, start: Start, answer: Answer, first_token: float, seconds: float
    ) -> None:
        self.requests[tenant, start.cache, start.mode] += 1
        self.verdicts[tenant, answer.verdict] += 1
        self.to_first_token[tenant, start.cache].add(first_token)
        self.to_the_end[tenant, start.cache].add(seconds)
        self.recent.append(Served(time.time(), tenant, start.cache, seconds))
        if start.cache not in ("miss", "bypass"):
            self.add(tenant, "saved_tokens", answer.finish.completion_tokens)
            self.add(tenant, "saved_seconds", max(0.0, answer.seconds - seconds))

    def refused(self, tenant: str, status: int) -> None:
        self.refusals[tenant, status] += 1
        self.last_refused[tenant, status] = time.time()

    def missed(self, key: Key, question: Question) -> None:
        """Notice a miss that only the digits in a system message caused, as a clock's do."""
        system = "\n".join(m.text[:8000] for m in question.messages() if m.role == "system")
        if not system:
            return
        undated = digest(key.tenant, key.question, _DIGITS.sub("0", system))
        if self._undated.pop(undated, hash(system)) != hash(system):
            self.add(key.tenant, "stamped_misses")
        self._undated[undated] = hash(system)
        if len(self._undated) > 2000:
            self._undated.popitem(last=False)
