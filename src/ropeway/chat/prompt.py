"""Turns a conversation into token ids, and says what its reply may hold."""

from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from ropeway.chat.conversation import Conversation, Json, plain_messages
from ropeway.chat.fitting import fit_messages
from ropeway.chat.formats import FALLBACK, call_format_of, fit_tools, thinking_after
from ropeway.chat.formats.tool_prompt import Tools
from ropeway.chat.images import ImageMarkup, refuse_images
from ropeway.chat.template_probe import PROBE_TOOL, TemplateProbe
from ropeway.core.errors import InvalidRequestError
from ropeway.core.reply_format import ReplyFormat
from ropeway.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ropeway.chat.template import ChatTemplate

_TURN_OPENING_TOKENS = 16  # Enough to hold a marker that is spelled out a byte at a time.
_READS_ONLY_TEXT = (
    "this model reads only text. Images need a vision model's original safetensors, and not a "
    "GGUF file or a quantized copy alone"
)
_TWO_CALLS = ("user", "call", "tool", "tool")


class ChatEncoder:
    """A tokenizer with its chat templates, each compiled at first use. Safe across threads."""

    def __init__(self, tokenizer: Tokenizer, images: ImageMarkup | None = None) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._templates: dict[str, ChatTemplate] = {}
        self._probe = cache(self._new_probe)

    def encode(
        self, chat: Conversation, max_model_len: int | None = None, image_texts: Sequence[str] = ()
    ) -> tuple[list[int], ReplyFormat]:
        """The ids up to where the assistant's next answer starts, and the format of that answer.

        Only the template makes control tokens: text that spells one gets the ids of text.
        `max_model_len` is as in `Tokenizer.encode`. `image_texts` are for the places that
        `take_images` left.
        """
        functions = chat.offered_functions()
        listed = [f for f in functions if f["name"] not in chat.described_in_messages] or functions
        tools = chat.verbatim_tools or [{"type": "function", "function": f} for f in listed]
        source = self._source(chat, has_tools=bool(tools))
        template, own_format = self._template(source), call_format_of(source)
        plain = plain_messages(chat.messages)
        for message in plain:
            refuse_images(message["content"], _READS_ONLY_TEXT)
        messages, tools = self._fit(chat, source, template.stamp_replies(plain), tools)
        token_ids = template.encode(chat, messages, tools, max_model_len, image_texts)
        is_continued = chat.continue_final_message
        opening = self._tokenizer.decode(token_ids[-_TURN_OPENING_TOKENS:])
        prompt_end = plain[-1]["content"] if is_continued else opening
        thinking = thinking_after(source, prompt_end, is_continued=is_continued)
        is_unwanted = chat.arguments().get("enable_thinking") is False and not is_continued
        if thinking and thinking.is_begun and is_unwanted and not chat.is_verbatim:
            # The template has no switch, so the model is shown a thought that is over.
            token_ids += self._tokenizer.encode(f"\n{thinking.end}\n\n", add_special_tokens=False)
            thinking = None
        choice = chat.tool_choice
        # Made to call in a format that it never learned, a model may not know when to stop.
        can_stop = own_format is not None or choice.mode != "required"
        call_format = own_format or FALLBACK
        return token_ids, ReplyFormat(
            thinking,
            call_format.name if functions or call_format.frames_text else None,
            {function["name"]: function for function in functions},
            can_stop if choice.parallel is None else choice.parallel,
        )

    def _fit(
        self, chat: Conversation, source: str, messages: list[Json], tools: Tools
    ) -> tuple[list[Json], Tools]:
        """The messages and tools as the template takes them."""
        # Calls must come in a format that replies are parsed for, even if the template has another.
        fits_tools = not chat.is_verbatim or bool(tools and "tools" not in source)
        if not fits_tools and any(message.get("tool_calls") for message in messages):
            as_given, fitted = (self._probe(source, bool(tools), fits) for fits in (False, True))
            fits_tools = not as_given.takes(_TWO_CALLS) and fitted.takes(_TWO_CALLS)
        fit = partial(
            fit_messages,
            thinking=thinking_after(source, "", is_continued=False),
            is_continued=chat.continue_final_message,
        )
        has_own_tools = bool(tools) and (not fits_tools or call_format_of(source) is not None)
        probe = self._probe(source, has_own_tools, fits_tools)
        messages = fit(messages, probe)
        if not fits_tools:
            return messages, tools
        messages, fitted_tools = fit_tools(source, messages, tools)
        if tools and not (has_own_tools or probe.takes(("opening",))):
            messages = fit(messages, probe)  # The tools have become a system message.
        return messages, fitted_tools

    def _new_probe(self, source: str, has_tools: bool, fits_tools: bool) -> TemplateProbe:
        template, tools = self._template(source), [PROBE_TOOL] * has_tools

        def render(messages: list[Json]) -> str:
            fitted = fit_tools(source, messages, tools) if fits_tools else (messages, tools)
            return template.render_sample(*fitted)

        return TemplateProbe(render, has_tools=has_tools)

    def _source(self, chat: Conversation, *, has_tools: bool) -> str:
        """With tools, the checkpoint's template for those, if its calls can be read."""
        source, for_tools = self._tokenizer.chat_template, self._tokenizer.tool_template
        if (
            has_tools
            and for_tools
            and (chat.is_verbatim or call_format_of(for_tools) or not source)
        ):
            return for_tools
        if source is None:
            raise InvalidRequestError(
                "This model has no chat template, so it takes a plain prompt but not messages.",
                "messages",
            )
        return source

    def _template(self, source: str) -> "ChatTemplate":
        from ropeway.chat.template import ChatTemplate  # Jinja is slow to import.

        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self._tokenizer, self._images)
        return self._templates[source]
