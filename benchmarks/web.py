"""Measures how web pages are read.

    python benchmarks/web.py site BUILT_SITE MARKDOWN_SOURCE
    python benchmarks/web.py pages LABELS.json FOLDER [--half held-out]

`site` compares the tokens of a built site with those of its source. `pages` takes the evaluation
data of trafilatura, which lists phrases that belong to each page's text and phrases that do not.
It also runs the other extractors, where they are installed.
"""

import argparse
import json
import re
import statistics
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer

from cagserver.documents import Limits, Selection
from cagserver.documents.conversion import Conversion
from cagserver.documents.formats.encodings import decode
from cagserver.documents.formats.web import convert_html
from cagserver.documents.reader import read

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRACTORS = {
    "cagserver": lambda _, page: convert_html(Conversion(page)).text,
    "trafilatura": lambda library, page: library.extract(page, favor_recall=True) or "",
    "resiliparse.extract.html2text": lambda library, page: library.extract_plain_text(
        page, main_content=True
    ),
    "html_to_markdown": lambda library, page: library.convert(page).content or "",
    "markdownify": lambda library, page: library.markdownify(page),
}


def site(arguments: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    counts = []
    for folder, include in ((arguments.built, ()), (arguments.source, ("*.md",))):
        corpus = read(Selection((folder,), include), Limits(), None)
        counts.append(sum(len(tokenizer.encode(each.text).ids) for each in corpus.documents))
        failed = [file.path for file in corpus.files if file.status == "failed"]
        print(
            f"{folder}: {len(corpus.documents)} documents, {counts[-1]:,} tokens; failed {failed}"
        )
    print(f"{counts[0] / counts[1]:.2f} times the tokens of its source")


def letters(text: str) -> str:
    """So that no extractor is judged by its markup."""
    return re.sub(r"[\W_]+", "", re.sub(r"\]\([^()]*\)", "", text)).lower()


def pages(arguments: argparse.Namespace) -> None:
    labels = json.loads(arguments.labels.read_text(encoding="utf-8")).values()
    labels = [each for each in labels if (arguments.folder / each["file"]).exists()]
    labels = sorted(labels, key=lambda each: each["file"])[arguments.half == "held-out" :: 2]
    labels = labels[: arguments.most]
    markup = [decode((arguments.folder / each["file"]).read_bytes()).text for each in labels]
    print(f"{len(labels)} pages\n{'':32}text kept  clutter gone  median CPU")
    for name, extract in EXTRACTORS.items():
        if not find_spec(name.partition(".")[0]):
            continue
        library, kept, gone, seconds = import_module(name), [], [], []
        for label, page in zip(labels, markup, strict=True):
            start = time.process_time()
            text = extract(library, page)
            seconds.append(time.process_time() - start)
            text = letters(text)
            kept += [letters(phrase) in text for phrase in label["with"]]
            gone += [letters(phrase) not in text for phrase in label["without"]]
        shares = f"{statistics.mean(kept):9.1%}{statistics.mean(gone):14.1%}"
        print(f"{name:32}{shares}{statistics.median(seconds) * 1000:9.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    of_site, of_pages = commands.add_parser("site"), commands.add_parser("pages")
    of_site.set_defaults(run=site)
    of_site.add_argument("built", type=Path)
    of_site.add_argument("source", type=Path)
    of_pages.set_defaults(run=pages)
    of_pages.add_argument("labels", type=Path)
    of_pages.add_argument("folder", type=Path)
    of_pages.add_argument("--half", choices=("development", "held-out"), default="held-out")
    of_pages.add_argument("--most", type=int, default=150, help="pages")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
