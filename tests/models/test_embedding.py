import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from cagserver.errors import Unavailable
from cagserver.models.embedding import DEFAULT_EMBEDDER, Embedder

TEXTS = ["How do I reset my password?", "I forgot my login.", "The garage opens at seven.", ""]


@pytest.fixture(scope="module")
def embedder():
    return Embedder(DEFAULT_EMBEDDER)


def test_vectors_have_unit_length_and_match_the_stock_model(embedder):
    vectors = embedder.encode(TEXTS)
    stock = SentenceTransformer(DEFAULT_EMBEDDER, device="cpu").encode(TEXTS)
    assert vectors.dtype == np.float32
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (vectors * stock).sum(axis=1).min() > 0.999
    assert embedder.encode([]).shape == (0, vectors.shape[1])


def test_says_what_it_cannot_read(embedder):
    assert embedder.reads_whole("word " * 254)
    assert not embedder.reads_whole("word " * 255)
    assert not embedder.reads_whole("ลาพักร้อนได้กี่วัน")


def test_first_use_from_many_threads_leaves_torch_as_it_was():
    def state():
        seed = torch.get_rng_state().tolist()
        return torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(), seed

    before, fresh = state(), Embedder(DEFAULT_EMBEDDER)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda text: fresh.encode([text]), TEXTS * 3))
    assert np.allclose(together, [fresh.encode([text]) for text in TEXTS * 3], atol=1e-3)
    assert state() == before


def test_nothing_heavy_is_imported_before_first_use():
    code = (
        "import sys, cagserver.retrieval, cagserver.models.embedding as e;"
        "e.Embedder('any'); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_folder_without_a_model_is_refused_in_one_line(tmp_path):
    with pytest.raises(Unavailable, match=r"^Cannot load the embedder [^\n]*$"):
        Embedder(str(tmp_path)).encode(["text"])


def test_a_model_of_static_word_vectors_is_refused(tmp_path):
    words = StaticEmbedding(Tokenizer(WordLevel({"a": 0}, unk_token="a")), embedding_dim=4)
    SentenceTransformer(modules=[words], device="cpu").save(str(tmp_path), create_model_card=False)
    with pytest.raises(Unavailable, match="is not a transformer"):
        Embedder(str(tmp_path)).encode(["a"])
