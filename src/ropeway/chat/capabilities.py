"""What a model can be asked for, going by its chat template."""

from contextlib import suppress

from ropeway.chat.conversation import Conversation
from ropeway.chat.images import ImageMarkup
from ropeway.chat.prompt import ChatEncoder
from ropeway.core.errors import InvalidRequestError
from ropeway.text.tokenizer import Tokenizer


def capabilities(tokenizer: Tokenizer, task: str, images: ImageMarkup | None) -> list[str]:
    """In Ollama's words. Any model with a template can be offered tools."""
    if task != "generation":
        return [task]
    chat = Conversation(messages=[{"role": "user", "content": "Hi"}], reasoning_effort="medium")
    with suppress(InvalidRequestError):
        _, reply_format = ChatEncoder(tokenizer, images).encode(chat)
        return [
            "completion",
            "tools",
            *["vision"] * bool(images),
            *["thinking"] * bool(reply_format.thinking),
        ]
    return ["completion"]
