"""Scans and pictures of text, read by the real engine, and how they join a running server."""

import email.message
import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from cagserver.documents import Limits, Selection, child
from cagserver.documents.ocr.jobs import OcrQueue
from cagserver.documents.reader import read
from support.scripted import ScriptedEngine, quoting
from support.servers import eventually

LEAVE, HOTEL = "Staff get 25 days of leave.", "The hotel limit is $180 a night."
RUSSIAN = [
    "Каждый сотрудник имеет право на 25 дней отпуска.",
    "Компания возмещает расходы на такси.",
]

# The real worker. It logs each page that the engine reads, and first waits while a file exists.
OBSERVED = """
import os, sys, time
from cagserver.documents import worker
from cagserver.documents.ocr import recognition

def recognize(pixels, pause, real=recognition.recognize):
    with open({folder!r} + "/pages", "a") as log:
        print(pixels.shape, file=log)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    while os.path.exists({folder!r} + "/hold"):
        time.sleep(0.02)
        pause()
    if pixels.shape[0] > pixels.shape[1]:
        os.abort() if os.path.exists({folder!r} + "/crash") else time.sleep(600)
    return real(pixels, pause)

recognition.recognize = recognize
worker.main(int(sys.argv[1]), float(sys.argv[2]))
"""


def picture(*lines, width=480):
    try:
        font = ImageFont.truetype("DejaVuSans.ttf", 22)
    except OSError:
        pytest.skip("needs DejaVu")
    image = Image.new("L", (width, 40 + 32 * len(lines)), 250)
    ImageDraw.Draw(image).multiline_text((20, 20), "\n".join(lines), 20, font, spacing=10)
    return image


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pdf(*pages, stamp=None):
    """Of texts and pictures."""
    file = io.BytesIO()
    canvas = Canvas(file)
    for page in pages:
        size = (300, 100) if isinstance(page, str) else [side / 2.5 for side in page.size]
        canvas.setPageSize(size)
        if isinstance(page, str):
            canvas.drawString(20, 50, page)
        else:
            canvas.drawImage(ImageReader(page), 0, 0, *size)
        if stamp:
            canvas.setFont("Helvetica", 1)
            canvas.drawString(5, 1, stamp)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def photo(seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (300, 400, 3), np.uint8)
    return Image.fromarray(noise).filter(ImageFilter.GaussianBlur(0.7))


def ruled_table():
    image = picture("City", "Paris", "Rome", width=330)
    draw, font = ImageDraw.Draw(image), ImageFont.truetype("DejaVuSans.ttf", 22)
    for x, y, text in [(130, 0, "Hotel"), (230, 0, "Meal"), (130, 1, "120"), (230, 2, "45")]:
        draw.text((x, 20 + 31 * y), text, 20, font)
    for n, x in enumerate((10, 120, 220, 320)):
        draw.line((x, 17, x, 110), 20)
        draw.line((10, 17 + 31 * n, 320, 17 + 31 * n), 20)
    return image


def mail(attachment):
    message = email.message.EmailMessage()
    message.set_content("From the copier.")
    message.add_attachment(attachment, "application", "pdf", filename="scan.pdf")
    return bytes(message)


@pytest.fixture(scope="module")
def scans(module_kb):
    leave, hotel = picture(LEAVE), picture(HOTEL)
    clear = Image.merge("LA", (Image.new("L", leave.size), leave.point(lambda v: 250 - v)))
    module_kb.write(
        {
            "mixed.pdf": pdf("Typed first.", leave.rotate(90, expand=True), "Typed last."),
            "upside-down.jpg": saved(hotel.rotate(181, expand=True, fillcolor=250), "JPEG"),
            "clear.png": saved(clear, "PNG"),
            "dark.webp": saved(hotel.point(lambda v: 255 - v), "WEBP"),
            "fax.tiff": saved(leave, "TIFF", save_all=True, append_images=[hotel]),
            "table.pdf": pdf(ruled_table()),
            "copier.eml": mail(pdf(hotel)),
            "russian.pdf": pdf(picture(*RUSSIAN, width=680)),
            "partly.png": saved(picture(LEAVE, HOTEL, RUSSIAN[1], width=520), "PNG"),
            "photo.jpg": saved(photo(), "JPEG"),
            "logo.png": saved(picture("ACME Tools", width=200), "PNG"),
            "cut.png": saved(leave, "PNG")[:100],
            "cut.tif": saved(leave, "TIFF")[:100],
        }
    ).read()
    return module_kb


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("mixed.pdf", f"Typed first.\n\n{LEAVE}\n\nTyped last.", "page 2 read by OCR"),
        ("upside-down.jpg", HOTEL, "page 1 read by OCR"),
        ("clear.png", LEAVE, "page 1 read by OCR"),
        ("dark.webp", HOTEL, "page 1 read by OCR"),
        ("fax.tiff", f"{LEAVE}\n\n{HOTEL}", "pages 1-2 read by OCR"),
        ("table.pdf", "| Paris | 120 |  |\n| Rome |  | 45 |", "page 1 read by OCR"),
        ("copier.eml", HOTEL, "attachment scan.pdf: page 1 read by OCR"),
    ],
)
def test_scans_are_read_and_named(scans, name, text, reason):
    assert scans.texts[name].endswith(text)
    assert scans.outcome(name) == f"loaded: {reason}"


def test_a_script_that_the_engine_lacks_is_named_and_not_served(scans):
    assert scans.outcome("russian.pdf").startswith("failed: page 1 illegible or in another script")
    assert scans.texts["partly.png"].split() == f"{LEAVE} {HOTEL} [illegible]".split()
    assert "some lines on page 1 are illegible" in scans.outcome("partly.png")


def test_photos_and_logos_are_ignored(scans):
    statuses = {name: scans.reports[name].status for name in ("photo.jpg", "logo.png", "cut.png")}
    assert set(statuses.values()) == {"ignored"}
    assert scans.outcome("cut.tif").startswith("failed: damaged")


class Engine:
    """The observed worker."""

    def __init__(self, folder):
        self.hold, self.crash, self._log = folder / "hold", folder / "crash", folder / "pages"
        self._log.touch()

    @property
    def pages(self):
        return len(self._log.read_text().splitlines())


@pytest.fixture
def engine(tmp_path, monkeypatch):
    script = OBSERVED.format(folder=str(tmp_path))
    monkeypatch.setattr(child, "COMMAND", [sys.executable, "-c", script])
    return Engine(tmp_path)


def test_pages_are_read_once_and_erased_with_their_file(kb, engine, tmp_path):
    cache, leave = tmp_path / "cache", picture(LEAVE)
    kb.write({"a.pdf": pdf(leave, picture("The code is red.")), "b.png": saved(leave, "PNG")})
    kb.read(cache=cache)
    (kb.path / "b.png").rename(kb.path / "c.png")
    kb.write({"a.pdf": pdf(leave, picture(HOTEL))}).read(cache=cache)
    assert kb.texts == {"a.pdf": f"{LEAVE}\n\n{HOTEL}", "c.png": LEAVE}
    assert engine.pages == 4
    (kb.path / "c.png").unlink()
    kb.read(cache=cache)
    assert not any(b"red." in entry.read_bytes() for entry in cache.iterdir())
    (kb.path / "a.pdf").unlink()
    kb.read(cache=cache)
    assert list(cache.iterdir()) == []


def test_photos_count_for_no_limit_and_are_looked_at_once(kb, engine, tmp_path):
    kb.write({f"{n}.jpg": saved(photo(n), "JPEG") for n in range(5)} | {"a.md": "Fact"})
    kb.read(Limits(max_files=2), tmp_path / "cache")
    queue = OcrQueue()
    corpus = read(Selection((kb.path,)), Limits(), tmp_path / "cache", queue)
    assert {file.reason for file in corpus.files} == {None, "a picture with little or no text"}
    assert (engine.pages, bool(queue)) == (0, False)


def test_a_crash_costs_one_page_and_is_not_cached(kb, engine, tmp_path):
    engine.crash.touch()
    kb.write({"a.pdf": pdf(Image.new("L", (50, 90)), picture(LEAVE))}).read(cache=tmp_path / "c")
    assert kb.texts == {"a.pdf": LEAVE}
    assert "page 2 read by OCR; OCR of page 1 crashed" in kb.outcome("a.pdf")
    corpus = read(Selection((kb.path,)), Limits(), tmp_path / "c", OcrQueue())
    assert corpus.files[0].status == "pending"


def test_a_file_is_given_up_after_a_few_pages_that_hang(kb, engine):
    kb.write({"a.pdf": pdf(*[Image.new("L", (50, 90))] * 6), "b.md": "Fact"})
    queue = OcrQueue()
    read(Selection((kb.path,)), Limits(), None, queue)
    queue._limits = Limits(convert_seconds=1.5)  # short for OCR alone
    queue.work(600, lambda: True)
    assert queue.take_finished()["a.pdf"].reason.startswith("OCR of pages 1-6 took too long")
    assert engine.pages <= 3


def test_a_stamp_is_not_served_for_its_scan(kb):
    kb.write({"a.pdf": pdf(picture(LEAVE), picture(HOTEL), stamp="Signed. " * 40)})
    (file,) = read(Selection((kb.path,)), Limits(), None, OcrQueue()).files
    assert (file.status, file.reason) == ("pending", "pages 1-2 waiting for OCR")


@pytest.fixture
def start(serve):
    def start(**settings):
        engine = ScriptedEngine()
        engine.script = quoting(r"\$(\d+)")
        return serve(engine=engine, **settings)

    return start


def statuses(server):
    documents = server.http.get("/v1/documents").json()["documents"]
    return {file["path"]: file["status"] for file in documents}


def test_a_scan_holds_up_nothing_and_joins_without_other_changes(kb, engine, start):
    engine.hold.touch()
    kb.write({"a.md": LEAVE, "scan.pdf": pdf(picture(HOTEL))})
    server = start(watch=False)
    assert statuses(server) == {"a.md": "loaded", "scan.pdf": "pending"}
    eventually(lambda: engine.pages, 120)
    step = server.status()["step"]
    assert ("OCR" in step["label"], step["done"], step["total"]) == (True, 0, 1)

    kb.write({"b.md": "Reloaded meanwhile."})
    assert (server.reload()["added"], server.reload()["failed"]) == (["b.md"], [])
    kb.write({"c.md": "Nobody has asked for this yet."})
    engine.hold.unlink()
    eventually(lambda: statuses(server)["scan.pdf"] == "loaded", 120)
    assert ("c.md" in statuses(server), engine.pages) == (False, 1)
    assert "180" in server.text("What is the hotel limit?")


def test_an_edited_scan_is_never_answered_from_its_old_text(kb, engine, start):
    kb.write({"scan.pdf": pdf(picture(HOTEL))})
    server = start()  # which waits for it, as there is nothing else to serve
    assert "180" in server.text("What is the hotel limit?")

    engine.hold.touch()
    kb.write({"scan.pdf": pdf(picture(HOTEL.replace("180", "195")))})
    server.reload()
    assert server.ask("What is the hotel limit?").status_code == 503
    engine.hold.unlink()
    eventually(lambda: server.ask("What is the hotel limit?").status_code == 200, 120)
    assert "195" in server.text("What is the hotel limit?")


def test_a_scan_that_is_deleted_while_it_is_read_leaves_nothing(kb, engine, start):
    engine.hold.touch()
    kb.write({"a.md": LEAVE, "scan.pdf": pdf(picture(HOTEL))})
    server = start()
    eventually(lambda: engine.pages, 120)
    (kb.path / "scan.pdf").unlink()
    server.reload()
    engine.hold.unlink()
    eventually(lambda: server.status()["step"] is None, 120)
    assert statuses(server) == {"a.md": "loaded"}
    assert not any(b"hotel" in content for content in server.stored().values())
