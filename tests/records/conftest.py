import pytest

from cagserver.records.database import Records


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    if request.param == "sqlite":
        return None
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def open_records(tmp_path):
    opened = []

    def open_one(url=None):
        opened.append(Records(url, tmp_path / "state"))
        return opened[-1]

    yield open_one
    for records in opened:
        await records.close()
