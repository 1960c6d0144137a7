from dataclasses import replace

import pytest

from cagserver.engines.embedded.attention.kernels import PLAIN, Kernels
from cagserver.kernels.cpu.attention import CpuAttention, why_not
from cagserver.kernels.gpu.graphs import run_again
from engines.embedded.toy_models import toy_engine, toy_model


@pytest.fixture(scope="session")
def model():
    return toy_model()


@pytest.fixture(params=["compiled", "attention", "padded"])
async def start(model, request):
    """Each test runs as one CPU kernel, on its attention alone, and padded for graphs on twins."""
    engines = []

    def start(model=model, **options):
        kernels = {
            "compiled": None,
            "attention": [] if why_not(model.dtype, 8) else [Kernels("CPU", CpuAttention())],
            "padded": [replace(PLAIN, capture=run_again)],
        }[request.param]
        engines.append(toy_engine(model, kernels=kernels, **options))
        assert not kernels or engines[-1].kernels is kernels[0]
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()
