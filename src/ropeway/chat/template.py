"""Renders a conversation with a model's Jinja template, in the dialect that transformers set."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ropeway.chat.control_tokens import ControlTokens, unstamped
from ropeway.chat.conversation import THINKING_SWITCHES, Conversation, Json
from ropeway.chat.effort import known_efforts, nearest_effort
from ropeway.chat.formats.tool_prompt import Tools
from ropeway.chat.images import ImageMarkup, as_parts, has_images
from ropeway.chat.stamp import STAMP
from ropeway.core.errors import InvalidRequestError, refusal
from ropeway.text.tokenizer import Tokenizer

# No message holds these, and no filter alters digits.
_MARK_START, _MARK_END = (f"{secrets.randbits(64):020}" for _ in range(2))
_STAMP_IN_ASCII = json.dumps(STAMP).strip('"')

_Render = Callable[[list[Json], Mapping[str, Any]], str]


class ChatTemplate:
    """A template, compiled for one tokenizer. Its methods raise `InvalidRequestError`."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, images: ImageMarkup | None = None
    ) -> None:
        self._images = images
        with _blaming_template():
            tree = _ENVIRONMENT.parse(source)
            literals = list(_literals(tree))
            texts = {getattr(node, field) for node, field in literals}
            texts.update(images.markers if images else ())
            self._control_tokens = ControlTokens(tokenizer, texts)
            for node, field in literals:
                setattr(node, field, self._control_tokens.stamp_literal(getattr(node, field)))
            self._template = _ENVIRONMENT.from_string(tree)
        # Each render copies these, which is slow for the `ChainMap` that Jinja keeps them in.
        self._template.globals = dict(self._template.globals)
        self._needs_parts = False
        self._needs_parts = images is not None and not self._shows_strings()
        self._efforts = known_efforts(source, self._sample_at_effort)

    def stamp_replies(self, messages: list[Json]) -> list[Json]:
        """Do this before calls are written into contents, or their arguments would be stamped."""
        stamp = self._control_tokens.stamp_reply
        return [
            {**m, "content": stamp(m["content"])} if m["role"] == "assistant" else m
            for m in messages
        ]

    def render_sample(self, messages: list[Json], tools: Tools, **arguments: str) -> str:
        """The text for a probe. Reasoning is on, since some templates show it only then."""
        switches = dict.fromkeys((*THINKING_SWITCHES, "add_generation_prompt"), True)
        variables = {"documents": None, "tools": tools or None, **self._control_tokens.variables}
        return self._render(messages, variables | switches | arguments)

    def encode(
        self,
        chat: Conversation,
        messages: list[Json],
        tools: Tools,
        max_model_len: int | None,
        image_texts: Sequence[str] = (),
    ) -> list[int]:
        """The prompt's ids. `messages` and `tools` are the chat's, as fitted to this template."""
        tidy = self._control_tokens.without_idle_stamps
        messages = [
            {**m, "content": tidy(m["content"])} if STAMP in m["content"] else m for m in messages
        ]
        variables = {
            "documents": None,
            **self._control_tokens.variables,
            **chat.arguments(),
            "tools": tools or None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        if chat.reasoning_effort and "reasoning_effort" not in chat.template_arguments:
            variables["reasoning_effort"] = nearest_effort(chat.reasoning_effort, self._efforts)
        if chat.continue_final_message:
            text = _render_open_ended(self._render, messages, variables)
        else:
            text = self._render(messages, variables)
        _check_none_dropped(self._render, messages, variables)
        if image_texts:
            text = self._with_images(text, image_texts)
        return self._control_tokens.encode(text, max_model_len)

    def _render(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        if self._images:
            messages = [
                {**m, "content": as_parts(m["content"])}
                if self._needs_parts or has_images(m["content"])
                else m
                for m in messages
            ]
        with _blaming_template():
            return self._template.render(variables, messages=messages)

    def _shows_strings(self) -> bool:
        """Some templates for images take a content only as a list of parts."""
        try:
            return _MARK_END in self.render_sample([{"role": "user", "content": _MARK_END}], ())
        except InvalidRequestError:
            return False

    def _with_images(self, text: str, image_texts: Sequence[str]) -> str:
        assert self._images
        first, *others = text.split(STAMP + self._images.placeholder)
        if len(others) != len(image_texts):
            raise refusal(
                "messages", "has an image that the model's chat template has no place for"
            )
        stamped = map(self._control_tokens.stamp_literal, image_texts)
        return first + "".join(map(str.__add__, stamped, others))

    def _sample_at_effort(self, effort: str) -> str | None:
        messages = [{"role": "user", "content": "Hello"}]
        try:
            return self.render_sample(messages, (), reasoning_effort=effort)
        except InvalidRequestError:
            return None


def _render_open_ended(render: _Render, messages: list[Json], variables: Mapping[str, Any]) -> str:
    """Cuts off what follows the last message's content, trimmed if the template trims it."""
    *earlier, last = messages
    marked = {**last, "content": f"{last['content']}{_MARK_END} "}
    text, found, rest = render([*earlier, marked], variables).rpartition(_MARK_END)
    if not found:
        raise InvalidRequestError(
            "The model's chat template leaves out the last message, so it can't be continued.",
            "continue_final_message",
        )
    return text if rest.startswith(" ") else text.rstrip()


def _check_none_dropped(
    render: _Render, messages: list[Json], variables: Mapping[str, Any]
) -> None:
    """Many templates skip a role that they don't know, so mark each message and look for it.

    Searching for the content itself would miss a short message that also occurs elsewhere, and
    would blame templates that rightly trim it, or cut the reasoning from its front.
    """
    marked = [_marked(m, f"{_MARK_START}{i}{_MARK_END}") for i, m in enumerate(messages)]
    after_marks = render(marked, variables).split(_MARK_START)[1:]
    found = {text.partition(_MARK_END)[0] for text in after_marks}
    for index, message in enumerate(messages):
        if marked[index] is not message and str(index) not in found:
            field = f"messages[{index}]"
            raise InvalidRequestError(
                f"The model's chat template would leave out `{field}`: it has no place for a "
                f"{message['role']!r} message like this one.",
                field,
            )


def _marked(message: Json, mark: str) -> Json:
    """A copy with the mark on what the message says; the message itself if it says nothing."""
    match message:
        case {"tool_calls": [{"function": {"name": str(name)} as function} as call, *others]}:
            call = {**call, "function": {**function, "name": name + mark}}
            return {**message, "tool_calls": [call, *others]}
        case {"content": content} if content.strip():
            return {**message, "content": content + mark}
    return message


@contextmanager
def _blaming_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template is a program, and can fail in any way that one can.
        raise InvalidRequestError(
            f"The model's chat template rejected `messages`: {unstamped(str(error))}", "messages"
        ) from None


def _literals(tree: jinja2.nodes.Template) -> Iterator[tuple[jinja2.nodes.Node, str]]:
    """Each node that holds a piece of text, with the name of the field that it is in."""
    for data in tree.find_all(jinja2.nodes.TemplateData):
        yield data, "data"
    for constant in tree.find_all(jinja2.nodes.Const):
        if isinstance(constant.value, str):
            yield constant, "value"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. It changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return text.replace(_STAMP_IN_ASCII, STAMP) if ensure_ascii else text


_ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
