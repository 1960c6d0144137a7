"""What recording costs a cache hit, how many records slow the reports, and how gaps are grouped.

    python benchmarks/records.py hits                  (needs wrk)
    python benchmarks/records.py scale [--records N] [--keep FOLDER]
    python benchmarks/records.py grouping --pairs FILE...

`hits` and `scale` take --database-url URL, of an empty PostgreSQL database. The default is SQLite.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import caches
from caches import KB, KEY, QUESTION, QUIET, load
from launching import Cag, cag, timed
from sqlalchemy import BigInteger, Column, Connection, MetaData, Table, Text

from cagserver.app.questions.grouping import LEAST_COSINE
from cagserver.cache.semantic import DEFAULT_QUESTION_EMBEDDER
from cagserver.keys import key_hash
from cagserver.models.embedding import Embedder
from cagserver.records import tables
from cagserver.records.backends import backend_for
from cagserver.records.questions.signatures import signature
from cagserver.records.transactions import Transactions

_DAYS = 29
_SIDE = 1000
_RARE = "dirigible"
_SEARCHES = {
    "common word": "hotel",
    "rare word": _RARE,
    "no match": "zeppelin",
    "no match, 2 words": "pension transfer",
    "no match, 4 letters": "yoga",
}


def settings_of(given: argparse.Namespace) -> dict[str, object]:
    return QUIET | ({"database_url": given.database_url} if given.database_url else {})


def hits(scratch: Path, given: argparse.Namespace) -> None:
    """One server, whose settings take turns, so that a noisy moment favours neither."""
    limited = {"hash": key_hash(KEY), "rate": "10000000/minute"}
    variants = {"off": "record_days = 0", "on": f"keys = {json.dumps(json.dumps([limited]))}"}
    with cag(scratch, watch=False, **settings_of(given)) as server:
        server.ask(QUESTION, "")
        asyncio.run(caches.fill(scratch / ".cag", 1000))
        settings = (scratch / "cag.toml").read_text()
        for questions in (1, 1000):
            rates: dict[str, list[float]] = {name: [] for name in variants}
            for _ in range(given.rounds):
                for name, line in variants.items():
                    (scratch / "cag.toml").write_text(f"{settings}\n{line}")
                    server.client.admin("reload", {})
                    rates[name].append(load(server.port, scratch, 32, questions)[1])
            off, on = map(statistics.median, rates.values())
            print(
                f"Among {questions:,} questions: {off:,.0f} hits/s, and {on:,.0f} with recording "
                f"and a rate limit ({on / off - 1:+.1%})"
            )
        assert server.tenant()["counts"]["generations"] == 1, "some requests were not hits"
        assert not server.client.admin("status")["warnings"], "records were lost"


def halves(count: int, began: float, step: float, seed: int) -> list[dict[str, object]]:
    """A record is made of two, so that the database can make a million from two thousand."""
    rng = random.Random(seed)
    words = " ".join(file.read_text() for file in sorted(KB.rglob("*.md"))).split()
    made = []
    for number in range(count):
        question, answer = (" ".join(rng.choices(words, k=k)) + " " for k in (5, 25))
        question += _RARE + " " if (seed, number) == (0, 0) else ""
        half = {"number": number, "ms": int(1000 * (began + number * step))}
        half |= {"hex": rng.randbytes(8).hex(), "question": question, "answer": answer}
        made.append(
            half | dict(zip(tables.SIGNATURE_COLUMNS, signature(question + answer), strict=True))
        )
    return made


def fill(connection: Connection, count: int, corpus: str) -> None:
    """The worst case for room: no two replies share their words. A fifth are declined, and one in
    a hundred has a rating and a comment."""
    run, is_sqlite = connection.exec_driver_sql, connection.dialect.name == "sqlite"
    run("PRAGMA cache_size = -600000" if is_sqlite else "SET LOCAL work_mem = '256MB'")
    step = _DAYS * 86_400 / count
    sides = {
        "a": halves(count // _SIDE, time.time() - _DAYS * 86_400, step * _SIDE, seed=0),
        "b": halves(_SIDE, 0, step, seed=1),
    }
    for name, rows in sides.items():
        columns = (
            Column(k, Text if isinstance(v, str) else BigInteger) for k, v in rows[0].items()
        )
        table = Table(name, MetaData(), *columns, prefixes=["TEMPORARY"])
        table.create(connection)
        connection.execute(table.insert(), rows)
    indexes = [index for table in tables.metadata.sorted_tables for index in table.indexes]
    for index in indexes:
        index.drop(connection)
    ms = "printf('%012x', a.ms + b.ms)" if is_sqlite else "lpad(to_hex(a.ms + b.ms), 12, '0')"
    id, digest = "b.hex || a.hex", "a.hex || b.hex"
    is_gap, is_rated = (
        f"(a.number + b.number) / {n} * {n} = a.number + b.number" for n in (5, 100)
    )
    selects = {
        "exchanges": f"{id}, 'default', {digest}, CASE WHEN {is_gap} THEN 'declined' ELSE "
        f"'unchecked' END, 'miss', '{corpus}', false, false, '', a.question || b.question, "
        "a.answer || b.answer, ''",
        "replies": f"'default', {ms} || a.hex || '0000', {id}, CASE WHEN {is_gap} THEN {digest} "
        f"END, CASE WHEN {is_gap} THEN 'declined' END, CASE WHEN {is_rated} THEN 'down' END, "
        f"CASE WHEN {is_rated} THEN b.question END",
        "quotations": f"{id}, '{corpus}', 'default'",
        "signatures": f"{id}, 'default', "
        + ", ".join(f"a.{n} | b.{n}" for n in tables.SIGNATURE_COLUMNS),
    }
    for name, values in selects.items():
        run(f"INSERT INTO {name} SELECT {values} FROM a CROSS JOIN b")
    for index in indexes:
        index.create(connection)
    if not is_sqlite:
        run("ANALYZE")  # as autovacuum would have, long before


def fill_and_group(home: Path, given: argparse.Namespace, settings: dict[str, object]) -> None:
    records = Transactions(backend_for(given.database_url, home / ".cag"))
    with cag(home, **settings) as server:
        corpus = server.tenant()["corpus"]
    seconds = timed(records.run, partial(fill, count=given.records, corpus=corpus))
    records.close()
    print(f"{given.records:,} records, filled in {seconds:.0f} s")
    with cag(home, **settings) as server:
        gaps, began = partial(server.client.admin, "gaps"), time.perf_counter()
        show("Gaps, never grouped before", timed(gaps))
        while gaps()["ungrouped"]:
            time.sleep(2)
        show("Until all are grouped", time.perf_counter() - began)


def scale(scratch: Path, given: argparse.Namespace) -> None:
    scratch = given.keep.absolute() if given.keep else scratch
    # Documents of its own, as an edit of the sample's would erase the kept answers.
    settings = settings_of(given) | {"kb": scratch / "kb"}
    if not (scratch / "kb").exists():
        (scratch / "kb").mkdir(parents=True)
        (scratch / "kb" / "hotels.txt").write_text("The hotel limit is $180 per night.")
        fill_and_group(scratch, given, settings)
    with cag(scratch, **settings) as server:
        show("Start", server.start_seconds)
        show("Gaps, first after a start", timed(server.client.admin, "gaps"))
        time_reports(server, given.rounds)
        run = partial(subprocess.run, cwd=scratch, check=True)
        for name in ("backup", "restore") if given.backup else ():
            show(name.title(), timed(run, [sys.executable, "-m", "cagserver", name, "file"]))


def time_reports(server: Cag, rounds: int) -> None:
    admin = server.client.admin
    requests = {
        "Gaps": partial(admin, "gaps"),
        "Log": partial(admin, "log"),
        "Log, rated down": partial(admin, "log", rating="down"),
        "Log, no such verdict": partial(admin, "log", verdict="unsupported"),
        **{f"Search, {k}": partial(admin, "log", search=v) for k, v in _SEARCHES.items()},
        "Purge one question": partial(admin, "purge", {"question": QUESTION}),
    }
    for name, request in requests.items():
        if name.startswith("Search"):
            assert bool(request()["entries"]) != ("no match" in name), name
        show(name, statistics.median(timed(request) for _ in range(rounds)))


def show(name: str, seconds: float) -> None:
    print(f"{name:<30}{seconds:6.2f} s", flush=True)


def grouping(_: Path, given: argparse.Namespace) -> None:
    """Each file's odd lines are for choosing the cosine, and its even lines for reporting."""
    embedder = Embedder(DEFAULT_QUESTION_EMBEDDER)
    for file in given.pairs:
        pairs = [json.loads(line) for line in file.read_text().splitlines()]
        for half, some in {"choosing": pairs[::2], "reporting": pairs[1::2]}.items():
            a, b = (embedder.encode([pair[side] for pair in some]) for side in "ab")
            found: dict[bool, list[float]] = {True: [], False: []}
            for pair, cosine in zip(some, (a * b).sum(axis=1), strict=True):
                is_read = all(embedder.reads_whole(pair[side]) for side in "ab")
                found[pair["same"]].append(float(cosine) if is_read else 0)
            for least in (0.65, 0.7, 0.75, 0.8, 0.85) if half == "choosing" else (LEAST_COSINE,):
                same, other = (statistics.fmean(c >= least for c in found[k]) for k in found)
                print(
                    f"{file.name}, {half}, {least}: joins {same:.0%} of same, {other:.0%} of other"
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (hits, scale, grouping)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--database-url")
    parser.add_argument("--keep", type=Path, help="for the records, which a later run times again")
    parser.add_argument("--backup", action="store_true", help="also time a backup and a restore")
    parser.add_argument("--pairs", type=Path, nargs="+", default=[])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[given.part](Path(folder), given)
