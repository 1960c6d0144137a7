"""EPUB: a book whose chapters are web pages."""

from urllib.parse import unquote

from cagserver.documents.conversion import Conversion, Unreadable
from cagserver.documents.formats.encodings import decode
from cagserver.documents.formats.package import Package, resolve
from cagserver.documents.formats.titles import titled
from cagserver.documents.formats.web import convert_html


def convert_epub(package: Package) -> Conversion:
    index = package.xml("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
    book = package.xml(index)
    files = {
        item.get("id"): resolve(index, unquote(item.get("href"))) for item in book.iter("{*}item")
    }
    chapters = dict.fromkeys(files[entry.get("idref")] for entry in book.iter("{*}itemref"))
    if "META-INF/encryption.xml" in package.names:
        locked = package.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        if any(unquote(entry.get("URI")) in chapters for entry in locked):
            raise Unreadable("encrypted; use a copy without DRM")
    whole = Conversion.joined([_chapter(package, name) for name in chapters])
    return titled(whole, book.findtext("{*}metadata/{*}title"))


def _chapter(package: Package, name: str) -> Conversion:
    def stylesheet(link: str) -> str:
        part = resolve(name, unquote(link))
        return package.read(part).decode(errors="replace") if part in package.names else ""

    source = decode(package.read(name))
    return convert_html(source, is_xml=True, of_site=False, stylesheet=stylesheet)
