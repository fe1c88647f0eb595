"""Small models that speak each format of tool calls and reasoning."""

import numpy as np

from ropeway.compute.batch import SAMPLE
from ropeway.text.tokenizer import Tokenizer
from tests.support.fake_executor import EOS, ScriptedExecutor
from tests.support.tokenizers import CHATML_TEMPLATE, byte_level_backend

_TURNS = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_NINE_CHARACTERS = "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
_ONE_CALL = "{% if not loop.first %}{{ raise_exception('one call') }}{% endif %}"
_HERMES = "<tool_call>{{ call.function | tojson }}</tool_call>"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def _template(call, opening=""):
    return _TURNS.replace("CALL", call).replace("OPENING", opening)


# Name: the template, its special markers, and its markers that are ordinary added tokens.
MODELS = {
    "no tools": (CHATML_TEMPLATE, [], []),
    "hermes": (
        _template(_HERMES, _SWITCH),
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "always thinks": (_template(_HERMES, "<think>\n"), [], []),
    "llama": (
        _template(_ONE_CALL + '{# ipython #}{"parameters": {{ call.function | tojson }}}'),
        ["<|python_tag|>"],
        [],
    ),
    "mistral": (
        _template(_NINE_CHARACTERS + "[TOOL_CALLS][{{ call.function | tojson }}]"),
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral named": (
        _template(
            "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
        ),
        ["[TOOL_CALLS]", "[ARGS]"],
        [],
    ),
}

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": f} for f in (WEATHER, {"name": "clock"})]

_FIRST = '{"name": "weather", "arguments": {"city": "Å}\\"s"}}'
_SECOND = '{"name": "clock", "arguments": {}}'
CALLS = [("weather", '{"city": "Å}\\"s"}'), ("clock", "{}")]
_HERMES_CALLS = f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>"
# How each model writes CALLS.
TWO_CALLS = {
    "no tools": _HERMES_CALLS,
    "hermes": f"<think>\nred\n</think>\n\n{_HERMES_CALLS}",
    "always thinks": f"red\n</think>\n\n{_HERMES_CALLS}",
    "llama": f"{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{_FIRST}, {_SECOND}]",
    "mistral named": "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in CALLS),
}


def chat_tokenizer(model, special_markers=()):
    template, special, added = MODELS[model]
    backend = byte_level_backend()
    backend.add_special_tokens([*special, *special_markers])
    backend.add_tokens([marker for marker in added if marker not in special_markers])
    return Tokenizer(backend, {"eos_token": "<|im_end|>"}, template)


class ChatExecutor(ScriptedExecutor):
    """Says what it was last told to."""

    def __init__(self, model, special_markers=(), **fields):
        super().__init__([], chat_tokenizer(model, special_markers), page_count=256, **fields)

    def say(self, text):
        self.script = [*self.model.tokenizer.encode(text), EOS]

    def _answer(self, context, target, mask, sampling, result):
        """A grammar may split the text into other tokens, so under one it is followed by bytes."""
        if mask is not None and target == SAMPLE:
            spell = self.model.tokenizer.token_bytes
            said = b"".join(map(spell, context[sampling.prompt_length :]))
            rest = b"".join(map(spell, self.script)).removeprefix(said)
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()
            fitting = [token for token in allowed if rest.startswith(spell(token))]
            target = max(fitting, key=lambda t: len(spell(t)), default=min(allowed, default=SAMPLE))
        super()._answer(context, target, mask, sampling, result)
