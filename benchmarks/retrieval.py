"""Measures retrieval and sources: python benchmarks/retrieval.py DATA

DATA holds a folder for each question set, with Markdown documents in `kb/` and a `questions.jsonl`
whose lines are {"question", "answers", "document", "evidence"}.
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
from cagserver.retrieval import Index
from cagserver.retrieval.passages import CountTokens
from cagserver.retrieval.words import sentences

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = 2000
SMALL_BUDGETS = (150, 250, 400)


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


def report_search(index: Index, questions: list[Question]) -> None:
    def has_evidence(asked: Question) -> bool:
        found = index.search(asked.question, BUDGET)
        return all(any(text in passage.text for passage in found) for text in asked.evidence)

    def has_answer(asked: Question, budget: int) -> bool:
        found = [p for p in index.search(asked.question, budget) if p.path == asked.document]
        return any(answer in passage.text for passage in found for answer in asked.answers)

    print(f"  {index.kind}")
    print(f"    all evidence within {BUDGET} tokens: {percent(map(has_evidence, questions))}")
    for budget in SMALL_BUDGETS:
        share = percent(has_answer(asked, budget) for asked in questions)
        print(f"    the answer within {budget} tokens:    {share}")


def report_sources(index: Index, questions: list[Question]) -> None:
    print("  first source in the right document")
    for name, answers in (
        ("span", [asked.answers[0] for asked in questions]),
        ("sentence", [asked.answering_sentence for asked in questions]),
    ):
        began = time.perf_counter()
        right = [
            [source.path for source in index.sources(answer, asked.question)][:1]
            == [asked.document]
            for answer, asked in zip(answers, questions, strict=True)
        ]
        each = (time.perf_counter() - began) / len(questions) * 1000
        print(f"    answered with the gold {name}: {percent(right)}, {each:.1f} ms each")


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


def search_times(index: Index, queries: Iterable[str]) -> str:
    times = []
    for query in queries:
        began = time.perf_counter()
        index.search(query, BUDGET)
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
    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
    embedder = None if options.embedder == "none" else Embedder(options.embedder)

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
            print(f"{name}: {len(corpus.documents)} documents, {len(questions)} questions")
            index = Index(corpus, count_tokens)
            report_search(index, questions)
            folder = (options.vectors or Path(scratch)) / name
            if embedder and (fused := index.with_vectors(embedder, folder, lambda: True)):
                report_search(fused, questions)
            report_sources(index, questions)


if __name__ == "__main__":
    main()
