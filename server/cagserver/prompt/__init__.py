"""From a corpus and a conversation to token ids."""

from cagserver.prompt.conversation import Message, ToolCall
from cagserver.prompt.framing import DEFAULT_INSTRUCTIONS, document_text, system_text, with_passages
from cagserver.prompt.template import ChatTemplate

__all__ = [
    "DEFAULT_INSTRUCTIONS",
    "ChatTemplate",
    "Message",
    "ToolCall",
    "document_text",
    "system_text",
    "with_passages",
]
