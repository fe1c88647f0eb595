"""Times `ropeway verify` against generating the same chats as one stream, by turns.

The records hold text only. Neither side finds a prompt in its cache, and loading is left out.
"""

import argparse
import time
from contextlib import closing

import orjson

from ropeway import InferenceEngine
from ropeway.models.loading.loader import load_executor
from ropeway.server.llm.routes import prepare_exchange
from ropeway.serving.served_model import ServedModel
from ropeway.verify.records import Record
from ropeway.verify.replay import Replayer
from ropeway.verify.verifier import Verifier

_URL = "/v1/chat/completions"
_PROMPTS = (
    "Write a long story about a lighthouse keeper.",
    "Explain in detail how a bicycle's gears work.",
    "Write a Python class for a bank account, with docstrings.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    options = {"quantize": arguments.quantize, "threads": arguments.threads}
    with (
        closing(load_executor(arguments.model, **options)) as executor,
        InferenceEngine(executor, prefix_cache=False) as engine,
    ):
        model = ServedModel(arguments.model, engine.pipeline, engine.backend)
        for temperature in (0, 0.8):
            generating_s = verifying_s = token_count = 0.0
            for seed, prompt in enumerate(("Hello", *_PROMPTS)):
                body = {
                    "messages": [{"role": "user", "content": prompt}],
                    "max_tokens": arguments.max_tokens if seed else 2,  # The first warms up.
                    "temperature": temperature,
                    "seed": seed,
                }
                started_s = time.perf_counter()
                exchange = prepare_exchange(model, _URL, body)
                result = engine.submit(exchange.requests[0]).result()
                answer = orjson.loads(orjson.dumps(exchange.writer.whole([result])))
                generated_s = time.perf_counter()
                verdict = Verifier(model, Replayer(executor)).verify(Record(_URL, body, answer))
                assert verdict.outcome == "verified", verdict
                if seed:
                    generating_s += generated_s - started_s
                    verifying_s += time.perf_counter() - generated_s
                    token_count += result.usage.completion_tokens
            print(
                f"temperature {temperature}: {token_count:.0f} tokens generated in "
                f"{generating_s:.2f} s and verified in {verifying_s:.2f} s, "
                f"{generating_s / verifying_s:.1f} times as fast"
            )


if __name__ == "__main__":
    main()
