"""Measures retrieval: python benchmarks/retrieval.py DATA

DATA holds a folder for each question set, with Markdown documents in `kb/` and a `questions.jsonl`
whose lines are {"question", "answers", "document", "evidence"}. The first half of each set's
questions is for tuning, and the second is reported.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from cagserver.documents.corpus import Corpus, Document
from cagserver.models.embedding import DEFAULT_EMBEDDER, Embedder
from cagserver.models.reranker import DEFAULT_RERANKER, Reranker
from cagserver.retrieval import Index
from cagserver.retrieval.passages import CountTokens
from cagserver.retrieval.words import sentences

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
BUDGET = 2000
SMALL_BUDGET = 300
FOCUS = 100
RUNS = ((FOCUS, True), (SMALL_BUDGET, True), (SMALL_BUDGET, False), (BUDGET, True), (BUDGET, False))
"""A budget, and whether the search goes by words alone, as that for focus passages does."""


@dataclass(frozen=True)
class Question:
    question: str
    answers: list[str]
    document: str
    evidence: list[str]

    @property
    def answering_sentence(self) -> str:
        found = (text[start:end] for text in self.evidence for start, end in sentences(text))
        return next((text for text in found if self.answers[0] in text), self.answers[0])


def read_set(folder: Path) -> tuple[Corpus, list[Question]]:
    kb = folder / "kb"
    documents = (
        Document(path.relative_to(kb).as_posix(), path.read_text("utf-8"))
        for path in sorted(kb.rglob("*.md"))
    )
    with (folder / "questions.jsonl").open(encoding="utf-8") as lines:
        return Corpus(tuple(documents)), [Question(**json.loads(line)) for line in lines]


def percent(outcomes: Iterable[bool]) -> str:
    return f"{100 * statistics.mean(outcomes):5.1f}%"


def report_search(index: Index, questions: list[Question], budget: int, lexical: bool) -> None:
    """Each text must stand unbroken in one passage. Labels count against the budget."""
    evidence, sentence, answer = [], [], []
    began = time.process_time()
    for asked in questions:
        found = index.search(asked.question, budget, lexical=lexical, sparing=budget == FOCUS)
        texts = [passage.text for passage in found]
        in_document = [passage.text for passage in found if passage.path == asked.document]
        evidence.append(all(any(each in text for text in texts) for each in asked.evidence))
        sentence.append(any(asked.answering_sentence.strip() in text for text in texts))
        answer.append(any(each in text for text in in_document for each in asked.answers))
    each_ms = (time.process_time() - began) / len(questions) * 1000
    shares = "".join(f"{percent(outcomes):>12}" for outcomes in (evidence, sentence, answer))
    print(f"  {'words' if lexical else 'all':<8}{budget:>6}{shares}{each_ms:>10.1f}")


def report_set(index: Index, questions: list[Question], count_tokens: CountTokens) -> None:
    print("  ranking tokens  paragraphs    sentence      answer    CPU ms")
    for budget, lexical in RUNS:
        report_search(index, questions, budget, lexical)
    fits = (sum(count_tokens(asked.evidence)) <= SMALL_BUDGET for asked in questions)
    print(f"  the paragraphs alone fit {SMALL_BUDGET} tokens for {percent(fits)}")


def large_corpus(texts: Sequence[str], documents: int, count_tokens: CountTokens) -> Corpus:
    """Documents of about 1,000 tokens, their paragraphs drawn from the texts' sentences."""
    pool = [text[start:end] for text in texts for start, end in sentences(text)]
    pool = [sentence for sentence in pool if not sentence.startswith("#")]
    paragraphs = round(1000 / (5 * statistics.mean(count_tokens(pool))))
    draw = random.Random(0)

    def document(number: int) -> Document:
        body = (" ".join(draw.choices(pool, k=5)) for _ in range(paragraphs))
        return Document(f"{number}.md", "\n\n".join([f"# Report {number}", *body]))

    return Corpus(tuple(map(document, range(documents))))


def search_times(index: Index, queries: Iterable[str], budget: int = BUDGET) -> str:
    times = []
    for query in queries:
        began = time.perf_counter()
        index.search(query, budget)
        times.append((time.perf_counter() - began) * 1000)
    slow = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return f"median {statistics.median(times):.1f} ms, p99 {slow:.1f} ms"


def report_scale(
    corpus: Corpus, queries: list[str], count_tokens: CountTokens, embedder: Embedder | None
) -> None:
    began = time.perf_counter()
    index = Index(corpus, count_tokens)
    built = time.perf_counter()
    edited = Corpus((Document("new.md", "One more document."), *corpus.documents[1:]))
    Index(edited, count_tokens, index)
    rebuilt = time.perf_counter()
    tokens = sum(passage.tokens for passage in index.passages)
    memory = psutil.Process().memory_info().rss / 2**20
    print(f"{len(corpus.documents):,} documents, {tokens:,} tokens in passages")
    print(f"  built in {built - began:.1f} s, after an edit in {rebuilt - built:.1f} s")
    print(f"  this process holds {memory:,.0f} MiB")
    print(f"  search by {index.kind}: {search_times(index, queries)}")
    print(f"  for focus passages: {search_times(index, queries, 100)}")
    long_queries = (document.text * 100 for document in corpus.documents[:10])
    print(f"  with queries of 100,000 tokens: {search_times(index, long_queries)}")
    if embedder:
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            fused = index.with_vectors(embedder, Path(folder), lambda: True)
        assert fused
        print(f"  embedded in {time.perf_counter() - began:.0f} s")
        print(f"  search by {fused.kind}: {search_times(fused, queries)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--embedder", default=DEFAULT_EMBEDDER, help="a model, or 'none'")
    parser.add_argument("--reranker", default=DEFAULT_RERANKER, help="a model, or 'none'")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="the model that counts tokens")
    parser.add_argument("--tuning", action="store_true", help="ask the half that is for tuning")
    parser.add_argument("--vectors", type=Path, help="keep vectors here between runs")
    parser.add_argument("--documents", type=int, nargs="*", default=[500, 2000])
    parser.add_argument("--embed-large", action="store_true", help="takes minutes on a CPU")
    options = parser.parse_args()
    sets = {
        path.parent.name: read_set(path.parent)
        for path in sorted(options.data.glob("*/questions.jsonl"))
    }
    if not sets:
        parser.error(f"{options.data} has no */questions.jsonl")
    tokenizer = Tokenizer.from_file(hf_hub_download(options.tokenizer, "tokenizer.json"))
    embedder = None if options.embedder == "none" else Embedder(options.embedder)
    reranker = None if options.reranker == "none" else Reranker(options.reranker)

    def count_tokens(texts: Sequence[str]) -> list[int]:
        return [len(ids) for ids in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    # Scale comes first, so that its memory is read before the embedder is loaded.
    corpus, questions = max(sets.values(), key=lambda each: len(each[1]))
    for size in options.documents:
        large = large_corpus([document.text for document in corpus.documents], size, count_tokens)
        queries = [asked.question for asked in questions[:300]]
        report_scale(large, queries, count_tokens, embedder if options.embed_large else None)

    with tempfile.TemporaryDirectory() as scratch:
        for name, (corpus, questions) in sets.items():
            middle = len(questions) // 2
            questions = questions[:middle] if options.tuning else questions[middle:]
            print(f"{name}: {len(corpus.documents)} documents, {len(questions)} questions")
            index = Index(corpus, count_tokens)
            folder = (options.vectors or Path(scratch)) / name
            fused = embedder and index.with_vectors(embedder, folder, lambda: True, reranker)
            report_set(fused or index, questions, count_tokens)


if __name__ == "__main__":
    main()
