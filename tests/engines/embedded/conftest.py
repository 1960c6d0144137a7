import pytest

from engines.embedded.toy_models import toy_engine, toy_model


@pytest.fixture(scope="session")
def model():
    return toy_model()


@pytest.fixture
async def start(model):
    engines = []

    def start(model=model, **options):
        engines.append(toy_engine(model, **options))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()
