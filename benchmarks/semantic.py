"""Recall, false hits and lookup time of the semantic cache.

    python benchmarks/semantic.py pairs|fit|traffic|near|lookup DATA

For `pairs` and `fit`, DATA holds pairs/*.jsonl and support-pairs.jsonl, with lines of
{"a", "b", "same"}. Fit on one such folder, and report on another that you have not read.
For `traffic` and `lookup`, it holds traffic/banking77.jsonl, with lines of {"question", "intent"}.
For `near`, it holds squad/ as retrieval.py reads it, and unanswerable.jsonl in the same form.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from operator import add
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from tokenizers import Tokenizer

from cagserver.answer.grounding.evidence import source_bears_on
from cagserver.cache.semantic import (
    DEFAULT_QUESTION_EMBEDDER,
    Glossary,
    Matcher,
    Neighbours,
    PairReport,
    evaluate_pairs,
)
from cagserver.cache.semantic.features import Features, score
from cagserver.engines.protocol import Finish
from cagserver.models.embedding import Embedder, Vectors
from cagserver.models.verifier import Verifier
from cagserver.prompt.events import Answer, Citation, Source
from cagserver.prompt.question import Question
from cagserver.retrieval import Index
from retrieval import TOKENIZER, read_set

Pair = tuple[str, str, bool]
Query = tuple[str, str]

GLOSSARY = Glossary()
ENTRIES = 100_000
PLAIN_COSINE = 0.9
FALSE_HIT_COST = 4  # in misses
FALSE_HITS = 0.009  # on the fitted pairs, so as to stay near 1% on others


def read_pairs(data: Path) -> dict[str, list[Pair]]:
    return {
        path.stem: [(row["a"], row["b"], row["same"]) for row in read_lines(path)]
        for path in [*sorted(data.glob("pairs/*.jsonl")), data / "support-pairs.jsonl"]
    }


def read_traffic(data: Path) -> list[Query]:
    return [(r["question"], r["intent"]) for r in read_lines(data / "traffic/banking77.jsonl")]


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def share(count: int, total: int) -> str:
    if not total:
        return ""
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return f"{count / total:.2%} of {total} ({low:.1%} to {high:.1%})"


def report_pairs(matcher: Matcher, data: Path) -> None:
    def show(name: str, report: PairReport) -> None:
        recall = share(report.hits, report.same)
        print(f"{name:15} {recall:34} {share(len(report.false_hits), report.different)}")

    print(f"{'':15} {'Recall (95% interval)':34} False hits")
    pooled = PairReport()
    for name, pairs in read_pairs(data).items():
        report = evaluate_pairs(matcher, pairs, GLOSSARY)
        pooled = PairReport(*map(add, astuple(pooled), astuple(report)))
        show(name, report)
    show("pooled", pooled)


def replay(
    queries: list[Query],
    embed: Callable[[str], Vectors | None],
    choose: Callable[[str, list[str]], int | None],
) -> str:
    """Ask each query of a cache that stores its misses."""
    intents, cache = dict(queries), Neighbours()
    hits = wrong = 0
    for question, intent in queries:
        if (vector := embed(question)) is None:
            continue
        candidates = cache.nearest(vector)
        if (chosen := choose(question, candidates)) is None:
            cache.add(question, vector)
        else:
            hits += 1
            wrong += intents[candidates[chosen]] != intent
    return f"{hits} hits, {wrong} of another intent ({wrong / max(hits, 1):.1%})"


def report_traffic(matcher: Matcher, data: Path) -> None:
    queries = read_traffic(data)
    questions = [question for question, _ in queries]
    vectors = dict(zip(questions, matcher.embedder.encode(questions), strict=True))

    def by_cosine(question: str, candidates: list[str]) -> int | None:
        return (
            0 if candidates and vectors[question] @ vectors[candidates[0]] >= PLAIN_COSINE else None
        )

    print("Traffic, plain cosine:", replay(queries, vectors.get, by_cosine), flush=True)
    ours = replay(
        queries,
        lambda question: matcher.embed(question, GLOSSARY),
        lambda question, candidates: matcher.choose(question, candidates, GLOSSARY),
    )
    print("Traffic, matcher:     ", ours)


def right_answers(folder: Path) -> tuple[Index, dict[str, Answer]]:
    """For each question, an answer that cites the passage in which its expected words stand."""
    corpus, questions = read_set(folder)
    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
    encode = partial(tokenizer.encode_batch_fast, add_special_tokens=False)
    index = Index(corpus, lambda texts: [len(ids) for ids in encode(texts)])
    texts = {document.path: document.text for document in corpus.documents}
    answers = {}
    for asked in questions:
        text, words = texts[asked.document], asked.answers[0]
        at = text.index(asked.answering_sentence, text.index(asked.evidence[0]))
        cited = [p for p in index.passages if p.path == asked.document and p.start <= at][-1]
        sources = (Source(cited.path, cited.text, start=cited.start),)
        citations = (Citation(0, len(words), 0, words),)
        answers[asked.question] = Answer(
            words, "", Finish("stop", 0, 0, 0), "full", "", sources, 0, citations=citations
        )
    return index, answers


def report_near_misses(matcher: Matcher, data: Path) -> None:
    """Questions that only look answerable, against a cache of all the answerable ones."""
    index, answers = right_answers(data / "squad")

    def passes(asked: str, cached: str) -> bool:
        return source_bears_on(answers[cached], Question(asked), index)

    cache, vectors = Neighbours(), {}
    for question in answers:
        if (vector := matcher.embed(question, GLOSSARY)) is not None:
            vectors[question] = vector
            cache.add(question, vector)
    near_misses = [row["question"] for row in read_lines(data / "unanswerable.jsonl")]
    hits: dict[str, list[tuple[str, str]]] = {"matcher": [], "plain cosine": []}
    for question in near_misses:
        if (vector := matcher.embed(question, GLOSSARY)) is None:
            continue
        candidates = cache.nearest(vector)
        if (chosen := matcher.choose(question, candidates, GLOSSARY)) is not None:
            hits["matcher"].append((question, candidates[chosen]))
        if vector @ vectors[candidates[0]] >= PLAIN_COSINE:
            hits["plain cosine"].append((question, candidates[0]))
    for name, pairs in hits.items():
        left = sum(passes(*pair) for pair in pairs)
        print(f"{name}: {len(pairs)} of {len(near_misses)} hit, {left} after the citation test")
    refused = sum(not passes(question, question) for question in answers)
    print("Right answers that fail that test for their own question:", share(refused, len(answers)))


def report_lookup(matcher: Matcher, data: Path) -> None:
    """Real questions give real candidates; random vectors fill the cache to its size."""
    questions = [question for question, _ in read_traffic(data)]
    cache = Neighbours()
    for question in questions[100:600]:
        if (vector := matcher.embed(question, GLOSSARY)) is not None:
            cache.add(question, vector)
    dimensions = matcher.embedder.encode([]).shape[1]
    filler = np.random.default_rng(0).standard_normal((ENTRIES - len(cache), dimensions), "f")
    for number, row in enumerate(filler / np.sqrt(dimensions, dtype="f")):
        cache.add(str(number), row)
    matcher.choose("How do I load the verifier?", ["How can I load the verifier?"], GLOSSARY)
    times = []
    for question in questions[:100]:
        started = time.perf_counter()
        if (vector := matcher.embed(question, GLOSSARY)) is not None:
            matcher.choose(question, cache.nearest(vector), GLOSSARY)
        times.append(1000 * (time.perf_counter() - started))
    median, high = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    print(
        f"Lookup among {len(cache):,}: median {median:.0f}, p95 {high:.0f}, max {max(times):.0f} ms"
    )


def fit(matcher: Matcher, data: Path) -> None:
    """Print the weights and the threshold for features.py."""
    pairs = [pair for source in read_pairs(data).values() for pair in source]
    examined = [(matcher.examine(b, [a], GLOSSARY), same) for a, b, same in pairs]
    features = [found[1] for found, _ in examined if found]
    labels = np.array([same for found, same in examined if found])
    spread = np.std(features, axis=0)
    model = LogisticRegression(C=0.1, class_weight={True: 1, False: FALSE_HIT_COST}, max_iter=1000)
    model.fit(features / spread, labels)
    weights = Features(*(round(float(weight), 2) for weight in model.coef_[0] / spread))
    print("WEIGHTS =", weights)
    scores = np.array([score(row, weights) for row in features])
    same = sum(pair[2] for pair in pairs)
    wrong = np.sort(scores[~labels])[::-1]
    threshold = math.ceil(100 * wrong[int(FALSE_HITS * (len(pairs) - same))]) / 100
    hits = scores >= threshold
    print("THRESHOLD =", threshold)
    print("Recall on these pairs:", share((hits & labels).sum(), same))
    print("False hits:", share((hits & ~labels).sum(), len(pairs) - same))


def main() -> None:
    commands = {
        "pairs": report_pairs,
        "fit": fit,
        "traffic": report_traffic,
        "near": report_near_misses,
        "lookup": report_lookup,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    matcher = Matcher(Embedder(DEFAULT_QUESTION_EMBEDDER), Verifier())
    commands[arguments.command](matcher, arguments.data)


if __name__ == "__main__":
    main()
