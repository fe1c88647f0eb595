"""The one way in: from a prompt, token ids or a conversation to a `PreparedRequest`."""

import copy
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace

from ropeway.chat.conversation import Conversation, plain_messages
from ropeway.chat.images import take_images
from ropeway.chat.prompt import ChatEncoder
from ropeway.chat.reply_grammar import reply_constraint
from ropeway.chat.reply_parser import hides_markers
from ropeway.core.constraint import Constraint
from ropeway.core.errors import ContextLengthError, InvalidRequestError, refusal
from ropeway.core.image import PromptImage
from ropeway.core.pooling import PoolingRequest
from ropeway.core.reply_format import ReplyFormat
from ropeway.core.request import PROMPT_FIELDS, GenerationRequest, PreparedRequest
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.engine.image_reader import ImageReader
from ropeway.engine.inserts import Inserts
from ropeway.models.language_model import LanguageModel

_BANNING_BIAS = -100.0
_SEED_BITS = 53  # JavaScript and jq would round a longer one that a client is told.
_RANDOM_SEEDS = (None, -1)  # Clients of llama.cpp and vLLM send -1 for "any".
_OPTIONS = [field.name for field in fields(GenerationRequest) if field.name not in PROMPT_FIELDS]


def _random_seed() -> int:
    return secrets.randbits(_SEED_BITS)


class RequestPipeline:
    """Validates, templates, tokenizes and compiles requests for one model. Safe across threads.

    Its methods raise `InvalidRequestError`. A long prompt is slow, so keep it off an event loop.
    """

    def __init__(self, model: LanguageModel, draw_seed: Callable[[], int] = _random_seed) -> None:
        self.model = model
        self._draw_seed = draw_seed
        self.chat = ChatEncoder(model.tokenizer, model.image_processor)
        self._images = ImageReader(*model.require_images()) if model.image_processor else None
        self._key = secrets.randbits(64)
        self._adapter: str | None = None
        self._by_adapter: dict[str, RequestPipeline] = {}

    def for_adapter(self, name: str | None) -> "RequestPipeline":
        """A pipeline all of whose requests take this adapter."""
        if name is None:
            return self
        if name not in self._by_adapter:
            other = copy.copy(self)
            other._adapter, other._by_adapter = name, {}
            self._by_adapter[name] = other
        return self._by_adapter[name]

    def prepare(
        self, request: GenerationRequest, conversation: Conversation | None = None
    ) -> PreparedRequest:
        """A `conversation` is the prompt of a request that has none.

        What this pipeline has prepared comes back at once, unless it has been edited since.
        """
        if isinstance(request, PoolingRequest) and self.model.pooler:
            return request
        self.model.require_task("generation")
        if self._adapter and request.adapter != self._adapter:
            request = replace(request, adapter=self._adapter)
        if conversation is not None:
            request.validate_options()
            return self._prepare_chat(request, conversation)
        if isinstance(request, PreparedRequest) and request.is_sealed_by(self._key):
            return request
        is_prepared = isinstance(request, PreparedRequest)
        request.validate()
        if request.messages is not None:
            return self._prepare_chat(request, Conversation.of_request(request))
        if request.thinking_token_budget not in (None, -1) and not is_prepared:
            raise refusal("thinking_token_budget", "needs messages, not a plain prompt")
        if request.prompt is not None:
            token_ids = self.model.tokenizer.encode(request.prompt, self.model.max_model_len)
            return self._resolve(request, "prompt", token_ids, ReplyFormat())
        reply_format = getattr(request, "reply_format", ReplyFormat())
        given_ids, images = request.prompt_token_ids, getattr(request, "images", ())
        return self._resolve(request, "prompt_token_ids", given_ids, reply_format, images=images)

    def encode_chat(
        self, chat: Conversation, max_model_len: int | None = None, salt: str | None = None
    ) -> tuple[list[int], ReplyFormat, tuple[PromptImage, ...]]:
        """As `ChatEncoder.encode`, and with its images."""
        if not self._images:
            return *self.chat.encode(chat, max_model_len), ()
        messages, sources = take_images(plain_messages(chat.messages))
        images, texts = self._images.read(sources, salt)
        token_ids, reply_format = self.chat.encode(
            replace(chat, messages=messages), max_model_len, texts
        )
        return self._images.widen(token_ids, images) if images else token_ids, reply_format, images

    def _prepare_chat(self, request: GenerationRequest, chat: Conversation) -> PreparedRequest:
        token_ids, reply_format, images = self.encode_chat(
            chat, self.model.max_model_len, request.cache_salt
        )
        answer = request.constraint
        if not (reply_format.is_plain_text or chat.is_verbatim):
            request = self._fit_to_reply(request, chat, reply_format)
        elif answer and (answer.json_schema is not None or answer.choice):  # It is all answer.
            reply_format = replace(reply_format, thinking=None)
            reply_format = reply_format if reply_format.functions else ReplyFormat()
        return self._resolve(request, "messages", token_ids, reply_format, answer, images)

    def _fit_to_reply(
        self, request: GenerationRequest, chat: Conversation, reply_format: ReplyFormat
    ) -> GenerationRequest:
        """Makes room for thoughts and calls in the grammar, and for their markers in the text."""
        tokenizer = self.model.tokenizer
        if answer := request.constraint:
            from ropeway.text.grammar.matcher import schema_of

            self._compile(answer)  # It must stand alone before it is built into more.
            if answer.json_schema is not None:
                answer = Constraint(json_schema=schema_of(answer))
        constraint = reply_constraint(
            reply_format,
            tokenizer.added_token_ids,
            must_call=chat.tool_choice.mode == "required",
            answer=answer,
        )
        if constraint:
            request = replace(request, constraint=constraint)
            request.validate_options()
        if hides_markers(reply_format, tokenizer):
            request = replace(request, skip_special_tokens=False)
        return request

    def _resolve(
        self,
        request: GenerationRequest,
        field: str,
        token_ids: Sequence[int] | None,
        reply_format: ReplyFormat,
        answer: Constraint | None = None,
        images: tuple[PromptImage, ...] = (),
    ) -> PreparedRequest:
        """Fits a valid request to the model's context, vocabulary and defaults.

        `answer` is its constraint from before that was built into a reply's grammar.
        """
        if not token_ids:
            raise InvalidRequestError(f"{field} has no tokens.", field)
        if request.adapter:
            self.model.require_adapter(request.adapter)
        room = self.model.max_model_len - len(token_ids)
        if room < (0 if request.max_tokens == 0 else 1):
            raise ContextLengthError(len(token_ids), self.model.max_model_len, field)
        if images:
            self._require_images_fit(token_ids, images, request.adapter)
        self.model.require_known_ids(token_ids, field)
        self.model.require_known_ids(request.stop_token_ids, "stop_token_ids")
        self.model.require_known_ids(list(request.logit_bias or ()), "logit_bias")
        defaults = self.model.generation_defaults
        max_tokens = defaults.max_tokens if request.max_tokens is None else request.max_tokens
        max_tokens = room if max_tokens is None else min(max_tokens, room)
        min_tokens = request.min_tokens or (0 if request.constraint else defaults.min_tokens)
        resolved = {name: getattr(request, name) for name in _OPTIONS}
        for name, declared in SAMPLING_FIELDS.items():
            if resolved[name] is None:
                resolved[name] = defaults.sampling.get(name, declared.default)
        if answer := answer or request.constraint:
            earlier = getattr(request, "output_type", None)
            resolved["output_type"] = earlier if answer.grammar else answer.output_type
        resolved.update(
            prompt_token_ids=list(map(int, token_ids)),
            images=images,
            max_tokens=max_tokens,
            min_tokens=min(min_tokens, max_tokens),
            stop=_stops(request, defaults.stop_strings),
            logit_bias=_biases(request, defaults.banned_token_ids),
            constraint=request.constraint and self._compile(request.constraint),
            parses_reply=bool(request.messages) or getattr(request, "parses_reply", False),
            seed=self._draw_seed() if request.seed in _RANDOM_SEEDS else request.seed,
        )
        return PreparedRequest(**resolved, reply_format=reply_format).sealed_by(self._key)

    def _compile(self, constraint: Constraint) -> Constraint:
        from ropeway.text.grammar.matcher import compile_constraint  # few requests need llguidance

        model = self.model
        eos_token_ids = model.generation_defaults.eos_token_ids
        return compile_constraint(constraint, model.tokenizer, model.vocab_size, eos_token_ids)

    def _require_images_fit(
        self, token_ids: Sequence[int], images: Sequence[PromptImage], adapter: str | None
    ) -> None:
        if adapter and self.model.adapters[adapter].adapts_tower:
            problem = f"has images, but {adapter!r} adapts the vision tower, which is not supported"
            raise refusal("messages", f"{problem}. Merge it into the weights")
        Inserts(token_ids, images, self.model)


def _stops(request: GenerationRequest, published: tuple[str, ...]) -> str | Sequence[str]:
    """The publisher's stop strings count as its end tokens do."""
    if not published or request.ignore_eos or request.constraint:
        return request.stop
    return tuple(dict.fromkeys(request.stop_strings + published))


def _biases(request: GenerationRequest, banned_ids: tuple[int, ...]) -> Mapping[int, float] | None:
    if not banned_ids:
        return request.logit_bias
    return {**dict.fromkeys(banned_ids, _BANNING_BIAS), **(request.logit_bias or {})}
