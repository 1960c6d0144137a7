"""Prefills a long prefix a piece at a time, with each request one piece longer than the last.

For one request, vLLM restores from disk only what fits in staging, and computes the rest. What
is on the card already does not count against that. It also reports no progress within a request.
"""

from collections.abc import Awaitable, Callable

from cagserver.engines.protocol import Prefix

Probe = Callable[[Prefix, int], Awaitable[int]]
"""Sends a prefix and one more token, and returns how many tokens were cached."""

_MOST_TOKENS = 16384


def piece_tokens(block: int, staging_tokens: int | None) -> int:
    """Half of staging at most, as the piece before may still be on its way to the disk.

    Halving keeps the ends of pieces in place from one start to the next, while staging varies
    with the free memory. A hybrid model can resume only at those ends.
    """
    tokens = _MOST_TOKENS
    while staging_tokens and tokens > staging_tokens // 2:
        tokens //= 2
    return max(tokens // block, 1) * block


async def prefill(
    prefix: Prefix, piece: int, block: int, probe: Probe, report: Callable[[int], None]
) -> int:
    """Returns the leading tokens that needed no prefill."""
    ids = prefix.token_ids
    reused = sent = 0

    def note(cached: int) -> int:
        # Hits up to `sent` may be our own prefill. With a draft model, vLLM computes the last
        # cached block again, so a piece that was wholly cached may seem a block short.
        return cached if cached > sent and reused >= sent - block else reused

    for end in range(piece, len(ids) - block + 1, piece):
        cached = await probe(Prefix(prefix.owner, ids[:end]), ids[end])
        kept_the_last = cached >= sent - block
        reused, sent = note(cached), end
        report(end)
        if not kept_the_last:
            break  # each further piece would start over too
    return note(await probe(prefix, 0))
