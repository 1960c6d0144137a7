import pytest

from cagserver.documents import Limits, Selection
from cagserver.documents.reader import read


class Folder:
    """A knowledge base on disk, and what its last read gave."""

    def __init__(self, path):
        self.path = path
        path.mkdir()

    def write(self, files):
        for name, content in files.items():
            file = self.path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        return self

    def read(self, limits=None, cache=None, **options):
        corpus = read(Selection((self.path,), **options), limits or Limits(), cache)
        self.reports = {report.path: report for report in corpus.files}
        self.documents = {document.path: document for document in corpus.documents}
        self.texts = {document.path: document.text for document in corpus.documents}
        return corpus

    def outcome(self, path):
        return f"{self.reports[path].status}: {self.reports[path].reason}"


@pytest.fixture
def kb(tmp_path):
    return Folder(tmp_path / "kb")


@pytest.fixture(scope="module")
def module_kb(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("module") / "kb")
