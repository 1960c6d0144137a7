from functools import cache

from cagserver.models import files
from cagserver.prompt import ChatTemplate

TINY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_folder():
    return files.fetch(TINY_MODEL, weights=False)


@cache
def load_template():
    return ChatTemplate.load(tiny_folder())


@cache
def load_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_folder())
