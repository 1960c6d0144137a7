"""The tiny model's tokenizer, with short templates in the manner of models that think."""

from functools import cache

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from cagserver.prompt import ChatTemplate
from support.model import load_tokenizer

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)
_STYLES = {
    # The special tokens, the other added tokens, and the template.
    "plain": ([], [], _TURNS),
    "instruct": ([], ["<think>", "</think>"], _TURNS),
    "hybrid": ([], ["<think>", "</think>"], _TURNS + "{{ '<think>\\n\\n</think>\\n\\n' }}"),
    "opened": ([], ["<think>", "</think>"], _TURNS + "{{ '<think>\\n' }}"),
    "seed": ([], ["<seed:think>", "</seed:think>"], _TURNS),
    "mistral": (
        ["[THINK]", "[/THINK]", "[TOOL_CALLS]"],
        [],
        "{% if messages[0].role != 'system' %}Use [THINK] and [/THINK].{% endif %}" + _TURNS,
    ),
    "gemma": (["<|channel>", "<channel|>"], [], _TURNS + "<|channel>thought\n<channel|>"),
    "cohere": (
        [],
        ["<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"],
        "{# <|START_RESPONSE|> #}" + _TURNS + "<|START_THINKING|>",
    ),
    "channels": (
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"],
        [],
        "{% for m in messages %}<|start|>{{ m.role }}"
        "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
        "{% endfor %}<|start|>assistant",
    ),
}


@cache
def tokenizer_in_style(style):
    special, added, source = _STYLES[style]
    backend = Tokenizer.from_str(load_tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(special)
    backend.add_tokens(added)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)


@cache
def template_in_style(style):
    return ChatTemplate(tokenizer_in_style(style))
