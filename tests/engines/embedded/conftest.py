import pytest

from cagserver.engines.embedded.attention.kernels import plain_kernels
from engines.embedded.toy_models import toy_engine, toy_model


@pytest.fixture(scope="session")
def model():
    return toy_model()


@pytest.fixture(params=["compiled", "portable", "fast"])
async def start(model, request):
    """Each test runs on the CPU's two paths, and on the GPU's with plain twins for kernels."""
    kernels = {"compiled": None, "portable": [], "fast": [plain_kernels()]}[request.param]
    engines = []

    def start(model=model, **options):
        engines.append(toy_engine(model, kernels=kernels, **options))
        assert bool(engines[-1].kernels) == bool(kernels)
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()
