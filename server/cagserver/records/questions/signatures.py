"""The log's search index: a Bloom filter of each exchange's text, as a narrow row of integers.

Whatever holds a word has all of that word's bits, so a search reads only the texts that do. Unlike
the databases' own full-text indexes, it finds parts of words in any script, is the same in both,
and leaves nothing behind of an erased row. What `signature` computes is a stored format.
"""

from collections.abc import Iterable

import numpy as np
from sqlalchemy import BigInteger, Connection, Select, literal, select

from cagserver.records.tables import SIGNATURE_COLUMNS, insert_or_replace, signatures

_BITS = 64 * len(SIGNATURE_COLUMNS)
_SCATTER = np.uint32(0x9E3779B1)


def signature(text: str) -> list[int]:
    """A bit for each run of three or four bytes within a word, whatever its case."""
    words = " ".join(text.casefold().split()).encode(errors="replace") + b"   "
    each = np.frombuffer(words, np.uint8).astype(np.uint32)
    inside = each != ord(" ")
    threes = each[:-3] << 16 | each[1:-2] << 8 | each[2:-1]
    is_three = inside[:-3] & inside[1:-2] & inside[2:-1]
    runs = np.concatenate([threes[is_three], (threes << 8 | each[3:])[is_three & inside[3:]]])
    mixed = runs * _SCATTER
    bits = np.zeros(_BITS, np.bool_)
    bits[((mixed ^ mixed >> 15) * _SCATTER >> 16) % _BITS] = True
    parts: list[int] = np.packbits(bits).view(">i8").tolist()
    return parts


def store(connection: Connection, tenant_id_and_text: Iterable[tuple[str, str, str]]) -> None:
    rows = [
        dict(zip(signatures.c.keys(), [id, tenant, *signature(text)], strict=True))
        for tenant, id, text in tenant_id_and_text
    ]
    if rows:
        connection.execute(insert_or_replace(connection, signatures), rows)


def candidates(tenant: str, search: str) -> Select[str]:
    """The exchanges that may hold every word."""
    parts = [each for each in zip(signature(search), SIGNATURE_COLUMNS, strict=True) if each[0]]
    has_bits = [
        signatures.c[name].bitwise_and(literal(bits, BigInteger)) == literal(bits, BigInteger)
        for bits, name in sorted(parts, key=lambda each: -(each[0] % 2**64).bit_count())
    ]
    return select(signatures.c.exchange).where(*has_bits, signatures.c.tenant == tenant)
