"""Anthropic's SDK, and its stream checked against the order of events that its docs give."""

import re

import anthropic

_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )*"
    r"message_delta message_stop "
)
_RAW = ("message_", "content_block_")


def client(server, key="none", **options):
    """It refuses a reply that its own types do not describe."""
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True, **options
    )


def request(question, **fields):
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    return {"model": "claude-any", "max_tokens": 100, "messages": messages} | fields


def streamed(sdk, question, **fields):
    """The message that the SDK puts together, given the `cag` object of its last delta."""
    with sdk.messages.stream(**request(question, **fields)) as stream:
        events = [event for event in stream if event.type.startswith(_RAW)]
        message = stream.get_final_message()
    assert _ORDER.fullmatch("".join(f"{event.type} " for event in events))
    begun = -1
    for event in events[1:-2]:
        begun += event.type == "content_block_start"
        assert event.index == begun
    message.cag = events[-2].cag
    return message


def plain(sdk, question, **fields):
    return sdk.messages.create(**request(question, **fields))


def text_of(message):
    return "".join(block.text for block in message.content if block.type == "text")
