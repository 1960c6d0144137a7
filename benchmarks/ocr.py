"""How many words of a scan are read rightly, and in their order.

    python benchmarks/ocr.py FOLDER --pages 20

Prints the prose of FOLDER's Markdown and text files, and spoils the pages as an office scanner
would: 150 to 300 dpi, up to 2 degrees askew, blur, noise and JPEG. Every fourth page has two
columns, and every seventh lies on its side or its head.
"""

import argparse
import io
import random
import re
import resource
import tempfile
import time
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import pypdfium2
from PIL import Image, ImageFilter
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader, simpleSplit
from reportlab.pdfgen.canvas import Canvas

from cagserver.documents import Limits, Selection
from cagserver.documents.reader import read

FONTS = ["Times-Roman", "Helvetica", "Courier"]


def paragraphs(folder, chance):
    """Those that the standard fonts can print."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".md", ".txt"))
    found = [" ".join(text.split()) for path in files for text in path.read_text().split("\n\n")]
    found = [text for text in found if re.fullmatch(r"[A-Z][ -~À-ÿ]{150,1200}", text)]
    found = [text for text in found if not re.search(r"\S{28}", text)]  # too wide for a column
    chance.shuffle(found)
    return iter(found)


def printed(texts, number, chance):
    """One page, and its words."""
    file, words = io.BytesIO(), []
    canvas = Canvas(file, pagesize=A4)
    font, size = FONTS[number % len(FONTS)], chance.choice([9, 10, 11, 12])
    canvas.setFont(font, size)
    for left, width in [(60, 225), (310, 225)] if number % 4 == 3 else [(60, 475)]:
        y = 780
        for text in texts:
            lines = simpleSplit(text, font, size, width)
            if y - 1.3 * size * len(lines) < 60:
                break
            for line in lines:
                canvas.drawString(left, y, line)
                y -= 1.3 * size
            y -= size
            words += text.split()
    canvas.save()
    if not words:
        raise SystemExit("The folder has too little prose for so many pages.")
    return file.getvalue(), words


def scanned(page, number, chance):
    dpi = chance.choice([150, 200, 300])
    picture = pypdfium2.PdfDocument(page)[0].render(dpi / 72, grayscale=True).to_pil()
    picture = picture.rotate(chance.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=255)
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(dpi / 300)))
    noise = np.random.default_rng(number).normal(0, 8, pixels.shape)
    picture = Image.fromarray((25 + 0.85 * pixels + noise).clip(0, 255).astype(np.uint8))
    if number % 7 == 6:
        picture = picture.rotate(90 * (number // 7 % 3 + 1), expand=True)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=60)
    return file, [72 * side / dpi for side in picture.size]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pages", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    texts, truths = paragraphs(options.folder, chance), []
    with tempfile.TemporaryDirectory() as scratch:
        canvas = Canvas(f"{scratch}/scan.pdf")
        for number in range(options.pages):
            page, words = printed(texts, number, chance)
            picture, size = scanned(page, number, chance)
            canvas.setPageSize(size)
            canvas.drawImage(ImageReader(picture), 0, 0, *size)
            canvas.showPage()
            truths.append(words)
        canvas.save()
        began = time.monotonic()
        corpus = read(Selection((Path(scratch),)), Limits(), None)
        seconds = time.monotonic() - began
    print(f"{corpus.files[0].status}: {corpus.files[0].reason}")
    (document,) = corpus.documents
    starts, right, extra = [*document.page_starts, None], 0, 0
    for number, truth in enumerate(truths):
        found = document.text[starts[number] : starts[number + 1]].split()
        matcher = SequenceMatcher(None, truth, found, autojunk=False)
        same = sum(block.size for block in matcher.get_matching_blocks())
        right, extra = right + same, extra + len(found) - same
        wrong = [
            (truth[a:b], found[c:d])
            for kind, a, b, c, d in matcher.get_opcodes()
            if kind != "equal"
        ]
        print(f"page {number + 1}: {same} of {len(truth)}", str(wrong[:4])[:200])
    total, usage = sum(map(len, truths)), resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{right / total:.2%} of {total:,} words right, with case and punctuation; {extra} wrong")
    print(f"{seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU")


if __name__ == "__main__":
    main()
