"""The tiny model's tokenizer, with short templates in the manner of models that call tools."""

import json
from functools import cache
from unittest import mock

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from cagserver.prompt import ChatTemplate
from support.model import load_tokenizer
from support.servers import InProcess

_CHATML = """{%- for m in messages %}<|im_start|>{{ m.role ~ '\n' ~ m.content }}
{%- if loop.first and tools %} Tools: TOOLS Write <tool_call>{"name": ...}</tool_call>{% endif -%}
CALLS<|im_end|>{% endfor %}<|im_start|>assistant{{ '\n' }}"""
_TAGGED_CALLS = """{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>
{%- endfor %}"""
_MISTRAL = """{%- set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}
{%- for m in messages %}
{%- if m.role == 'system' %}SYSTEM
{%- elif m.role == 'user' %}
{%- if loop.previtem and loop.previtem.role == 'tool' %}{{ raise_exception('order') }}{% endif %}
{%- if tools and m == last %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif -%}
[INST]{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}
{%- if m.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif -%}
[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}
{%- elif m.tool_calls %}CALLS<|im_end|>{% else %}{{ m.content }}<|im_end|>{% endif %}
{%- endfor %}"""
_MISTRAL_TOKENS = ["[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[TOOL_CALLS]"]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>"]
STYLES = {
    # The special tokens, the other added tokens, and the template.
    "qwen": (
        [],
        _TAGS,
        _CHATML.replace("TOOLS", "{{ tools | tojson }}").replace("CALLS", _TAGGED_CALLS),
    ),
    # It prints tools as Python would, and leaves out earlier calls.
    "smollm": ([], _TAGS, _CHATML.replace("TOOLS", "{{ tools | string }}").replace("CALLS", "")),
    "llama": (
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        [],
        """{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>
        {%- if tools and loop.first %}Environment: ipython {% endif %}
        {%- if tools and loop.index == 2 %}{{ tools | tojson(indent=4) }}{% endif %}
        {%- if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one') }}
        {%- elif m.tool_calls %}{% set f = m.tool_calls[0].function -%}
        {"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
        {%- else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif -%}
        <|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>""",
    ),
    "old mistral": (
        _MISTRAL_TOKENS,
        [],
        _MISTRAL.replace("SYSTEM", "{{ raise_exception('system') }}").replace(
            "CALLS", "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
        ),
    ),
    "mistral": (
        [*_MISTRAL_TOKENS, "[CALL_ID]", "[ARGS]"],
        [],
        _MISTRAL.replace("SYSTEM", "{{ m.content }}<|im_end|>").replace(
            "CALLS",
            "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
            "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        ),
    ),
}
ORDER = {
    "name": "get_order",
    "description": "Look up an order.",
    "parameters": {
        "type": "object",
        "properties": {"id": {"type": "integer", "minimum": 1, "maximum": 99}},
        "required": ["id"],
    },
}
REFUND = {"name": "refund", "parameters": ORDER["parameters"]}
TOOLS = [{"type": "function", "function": each} for each in (ORDER, REFUND)]


def tokenizer_with(source, special=(), added=()):
    backend = Tokenizer.from_str(load_tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)


@cache
def calling_tokenizer(style):
    special, added, source = STYLES[style]
    return tokenizer_with(source, special, added)


@cache
def calling_template(style):
    return ChatTemplate(calling_tokenizer(style))


def calling_server(folder, engine=None, style="qwen", **flags):
    with mock.patch("support.servers.load_template", lambda: calling_template(style)):
        return InProcess(folder, engine, **flags)


def tagged(name="get_order", **arguments):
    """A call, as Qwen3 and SmolLM3 write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def lookup(result, id="c1"):
    """The messages of a call and its result."""
    function = {"name": "get_order", "arguments": '{"id": 17}'}
    return [
        {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]
