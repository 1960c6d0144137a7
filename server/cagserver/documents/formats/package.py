"""The zip archives of XML that Office, OpenDocument and EPUB files are."""

import io
import posixpath
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from lxml import etree

from cagserver.documents.conversion import Unreadable

Element: TypeAlias = Any  # lxml has no types of its own


class Package:
    """Parts that `xml` has parsed can be edited in place, and `repacked` holds the edits."""

    def __init__(self, data: bytes, max_unpacked_bytes: int) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._parsed: dict[str, Element] = {}
        self.names = dict.fromkeys(self._archive.namelist())
        # zipfile never returns more of a member than its declared size.
        size = sum(member.file_size for member in self._archive.infolist())
        if size > max_unpacked_bytes:
            raise Unreadable(
                f"unpacks to {size:,} bytes, over the limit of {max_unpacked_bytes:,}; "
                "split it or raise max_unpacked_bytes"
            )

    def read(self, name: str) -> bytes:
        return self._archive.read(name)

    def xml(self, name: str) -> Element:
        if name not in self._parsed:
            parser = etree.XMLParser(
                resolve_entities=False, huge_tree=True, remove_comments=True, remove_pis=True
            )
            self._parsed[name] = etree.fromstring(self.read(name), parser)
        return self._parsed[name]

    def stream(self, name: str, tag: str) -> Iterator[Element]:
        """Elements one at a time, for parts too large to keep."""
        with self._archive.open(name) as file:
            for _, element in etree.iterparse(file, tag=tag, resolve_entities=False):
                yield element
                element.clear()

    def related(self, name: str, kind: str = "") -> dict[str, str]:
        """The parts that an Office part refers to, by relationship id."""
        return {
            link.get("Id"): resolve(name, link.get("Target"))
            for link in self.relationships(name)
            if link.get("Type").endswith(kind) and link.get("TargetMode") != "External"
        }

    def relationships(self, name: str) -> Iterable[Element]:
        folder, file = posixpath.split(name)
        index = posixpath.join(folder, "_rels", f"{file}.rels")
        return self.xml(index) if index in self.names else ()

    def title(self) -> str | None:
        """As its properties state it. A fault in them is no reason to lose the document."""
        for name in (*self.related("", "/core-properties").values(), "meta.xml"):
            with suppress(KeyError, etree.XMLSyntaxError):
                return str(self.xml(name).findtext(".//{*}title", ""))
        return None

    def repacked(self) -> bytes:
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name in self.names:
                if name in self._parsed:
                    archive.writestr(name, etree.tostring(self._parsed[name], encoding="utf-8"))
                else:
                    archive.writestr(name, self.read(name))
        return file.getvalue()


def resolve(part: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(part), target)).lstrip("/")


def tag_of(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element, name: str, default: str = "") -> str:
    """By its local name, as strict and transitional Office files differ in their namespaces."""
    return next((text for key, text in element.items() if key.rpartition("}")[2] == name), default)


def remove(root: Element, elements: Iterable[Element]) -> None:
    """Takes elements out of the tree, and leaves the text that follows each."""
    for element in list(elements):
        element.tag = "removed"
    etree.strip_elements(root, "removed", with_tail=False)
