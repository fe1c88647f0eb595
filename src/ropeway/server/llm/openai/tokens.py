"""vLLM's `/tokenize` and `/detokenize`."""

from ropeway.chat.conversation import Json
from ropeway.core.errors import refusal
from ropeway.server.access import Caller
from ropeway.server.http.json_io import validate
from ropeway.server.llm.bodies import Items, Strict
from ropeway.server.llm.openai.chat import ChatBody
from ropeway.server.llm.openai.logprobs import token_text
from ropeway.serving.served_model import ServedModel


class TokenizeBody(Strict):
    model: str | None = None
    """A served name, or an adapter's. A server of one model needs none."""
    prompt: str
    """The text."""
    add_special_tokens: bool = True
    """Adds what the tokenizer puts around a text, such as its first token."""
    return_token_strs: bool = False
    """Adds each token's text."""


class TokenizeChatBody(ChatBody):
    return_token_strs: bool = False
    """Adds each token's text."""


class DetokenizeBody(Strict):
    model: str | None = None
    """A served name, or an adapter's. A server of one model needs none."""
    tokens: Items[int]
    """The token ids."""


def tokenize(model: ServedModel, fields: Json, caller: Caller) -> Json:
    """Unlike a completion, it takes text that is too long for the context."""
    body: TokenizeChatBody | TokenizeBody
    if "messages" in fields:
        body = TokenizeChatBody.read(fields, add_special_tokens=(False,))
        token_ids = model.encode_chat(body.conversation(), caller.salted(None))
    else:
        body = validate(TokenizeBody, fields)
        token_ids = model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    texts = [token_text(model.tokenizer, i) for i in token_ids] if body.return_token_strs else None
    return {
        "count": len(token_ids),
        "max_model_len": model.max_model_len,
        "tokens": token_ids,
        "token_strs": texts,
    }


def detokenize(model: ServedModel, fields: Json, caller: Caller) -> Json:
    body = validate(DetokenizeBody, fields)
    vocab_size = model.pipeline.model.vocab_size
    if not all(0 <= token_id < vocab_size for token_id in body.tokens):
        raise refusal("tokens", f"must be ids from 0 to {vocab_size - 1}")
    return {"prompt": model.tokenizer.decode(body.tokens)}
