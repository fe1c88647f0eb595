"""A model that works through a list of tool calls, and the measure of an agent's cache hits."""

import json
from itertools import pairwise

import numpy as np

from ropeway.models.language_model import GenerationDefaults
from ropeway.text.tokenizer import Tokenizer
from tests.support.fake_executor import FakeExecutor

DONE = "The copy is good."
# It behaves as Qwen 3's does: only the replies since the last user's message keep their thoughts.
TEMPLATE = (
    "{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}"
    "{% endfor %}"
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > ns.asked %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


class ScriptedAgent(FakeExecutor):
    """Thinks, and makes the first of `calls` that its prompt does not hold yet.

    It reads its prompt back from its pages, so a wrong cache hit derails it.
    """

    def __init__(self, backend, context_tokens):
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        tokenizer = Tokenizer(backend, {"eos_token": "<|im_end|>"}, TEMPLATE)
        size = tokenizer.backend.get_vocab_size()
        super().__init__(
            context_tokens // 16,
            tokenizer=tokenizer,
            vocab_size=size,
            generation_defaults=GenerationDefaults(eos_token_ids=(tokenizer.eos_token_id,)),
        )
        self.calls = []
        self.last_prompt = ""
        self._replies = {}

    def _store(self, segment):
        positions = segment.start_position + np.arange(len(segment.token_ids))
        pages = np.array(segment.page_ids)
        self._cells[pages[positions // 16], positions % 16] = segment.token_ids
        return self._cells[pages].ravel()[: positions[-1] + 1]

    def _answer(self, context, target, mask, sampling, result):
        """A grammar may split the text into other tokens, so the reply is followed as text."""
        tokenizer = self.model.tokenizer
        prompt, said = np.split(context, [sampling.prompt_length])
        if (key := prompt.tobytes()) not in self._replies:
            self._replies[key] = self._reply(tokenizer.decode(prompt.tolist()))
        rest = self._replies[key].removeprefix(tokenizer.decode(said.tolist()))
        starts = (rest[:length] for length in range(len(rest), 0, -1))
        tokens = (tokenizer.encode(start, add_special_tokens=False)[0] for start in starts)
        allowed = (t for t in tokens if mask is None or mask[t // 32] >> t % 32 & 1)
        result.token_ids.append(next(allowed, tokenizer.eos_token_id))
        result.logprobs.append(0.0)
        result.top_logprobs.append([])

    def _reply(self, prompt):
        if f'"name": "{self.calls[0][0]}"' not in prompt:
            return "Copying a file"  # A client asks for a title on the side.
        self.last_prompt = prompt
        thought = "" if prompt.endswith("</think>\n\n") else "<think>\nOne step more.\n</think>\n\n"
        for name, arguments in self.calls:
            if json.dumps(next(iter(arguments.values()))) not in prompt:
                call = json.dumps({"name": name, "arguments": arguments})
                return f"{thought}<tool_call>\n{call}\n</tool_call>"
        return thought + DONE


def recorded_results(engine):
    """A list that gains the result of each request that the engine's backend is given."""
    results, submit = [], engine.backend.submit

    def record(request):
        handle = submit(request)
        handle.future.add_done_callback(lambda f: f.exception() or results.append(f.result()))
        return handle

    engine.backend.submit = record
    return results


def cached_shares(results):
    """For each turn but the first, its cached tokens over all those of the turn before."""
    return [b.usage.cached_tokens / a.usage.total_tokens for a, b in pairwise(results)]
