"""What a file's name says about it."""

from pathlib import PurePosixPath
from typing import Literal

Verdict = tuple[Literal["ignored", "failed"], str]

ONLY_LINKS = "only a menu or a redirect, and scripts are not run"
"""Why a page is no document, though only its content can show that."""


def suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


MARKDOWN = suffixes("md markdown mdx mdown mkd qmd rmd")
TABLES = suffixes("csv tsv")
JSON = suffixes("json jsonl ndjson")
HTML = suffixes("html htm xhtml")
MAIL = suffixes("eml mht mhtml")
EXPORTS = suffixes("doc xls")
"""Web applications give these names to pages and web archives."""
BINARY = EXPORTS | suffixes(
    "pdf rtf epub docx docm dotx pptx pptm ppsx potx xlsx xlsm xltx odt ott ods ots odp otp"
)
_TEXT = suffixes("txt text rst adoc asciidoc org tex wiki yaml yml toml xml srt vtt ics")
SCANNABLE = suffixes("png jpg jpeg tif tiff webp")
_READABLE = MARKDOWN | TABLES | JSON | HTML | MAIL | BINARY | SCANNABLE | _TEXT | {""}
_PICTURES = suffixes("gif svg bmp heic avif ico")

# People expect these to be read, so they fail loudly where other types are only ignored.
_FIXES = {
    suffixes("dot pages wpd wps hwp hwpx fodt"): "save it as .docx",
    suffixes("ppt pps key fodp"): "save it as .pptx",
    suffixes("xlsb numbers fods"): "save it as .xlsx",
    suffixes("msg mbox pst emlx"): "save each message as .eml",
    suffixes("zip 7z rar tar gz tgz bz2 xz"): "unpack it",
    suffixes("one vsd vsdx odg pub xps oxps djvu mobi azw3 chm ps"): "export it as PDF",
    suffixes("gdoc gsheet gslides"): "it is only a link, so download the document",
    suffixes("ipynb"): "export it as Markdown",
}

_LITTER_NAMES = {"thumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin"}
_LITTER_NAMES |= {"lost+found", "node_modules", "__pycache__", "4913"}  # Vim's write probe
_LITTER_ENDS = ("~", ".tmp", ".bak", ".swp", ".orig", ".part", ".crdownload")


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def is_litter(name: str) -> bool:
    """Hidden, or left behind by an editor, a download or a file manager."""
    name = name.lower()
    return (
        name.startswith((".", "~$"))
        or name.endswith(_LITTER_ENDS)
        or name in _LITTER_NAMES
        or name[:1] == name[-1:] == "#"
    )


def refusal(suffix: str) -> Verdict | None:
    """Why files with this suffix are not read, or None if they are."""
    if suffix in _READABLE:
        return None
    if suffix in _PICTURES:
        return "ignored", "pictures of this type are not read"
    for kinds, fix in _FIXES.items():
        if suffix in kinds:
            return "failed", f"{suffix} files are not supported; {fix}"
    return "ignored", f"not a document type; if it is text, add *{suffix} to include"


def is_picture(data: bytes) -> bool:
    """Of a type that OCR reads, by its first twelve bytes."""
    is_webp = data.startswith(b"RIFF") and data[8:12] == b"WEBP"
    return is_webp or data.startswith((b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*"))


def needs_converter(data: bytes, suffix: str) -> bool:
    return suffix in BINARY | HTML | MAIL | SCANNABLE or data.startswith(
        (b"%PDF-", b"PK\x03\x04", b"{\\rtf", b"\xd0\xcf\x11\xe0")
    )
