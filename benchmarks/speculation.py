"""Decode speed with speculation, against plain decode of the same tokens.

python benchmarks/speculation.py --workload edit chat --streams 1 4 16 --speculate ngram int4
"""

import argparse
from contextlib import ExitStack
from itertools import cycle, islice

from paired_runs import KV_CACHE_TOKENS, TARGET, chat, print_ratios, run_together

from ropeway import InferenceEngine
from ropeway.models.loading.loader import load_executor

DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTICE = (
    "The library will be closed on Monday while the heating is repaired. Books that are due that "
    "day can be returned on Tuesday without a fine. The reading group will meet in the town hall "
    "instead, at the usual time, and the children's story hour is moved to Thursday morning."
)
LETTER = (
    "Thank you for you're order. We recieved it on Friday and it will be shiped as soon as the "
    "last item arrives in our warehouse. If you would prefer to get the other items sooner, please "
    "reply to this message and we will send them seperately at no extra cost."
)
CODE = """def average_price(items):
    total = 0
    count = 0
    for item in items:
        if item.price is not None:
            total += item.price
            count += 1
    if count == 0:
        return None
    return total / count
"""
PROMPTS = {
    "edit": [
        f"Fix the spelling in this text and change nothing else:\n\n{LETTER}",
        f"Rename the variable total to price_sum. Give the whole function.\n\n```python\n{CODE}```",
        f"Repeat this notice word for word:\n\n{NOTICE}",
        f"Add type hints to this function.\n\n```python\n{CODE}```",
        f"Rewrite this notice with Wednesday in place of Monday:\n\n{NOTICE}",
    ],
    "chat": [
        "Why is the sky blue?",
        "I have a job interview tomorrow. How should I prepare?",
        "Write a short story about a lighthouse keeper.",
        "What is the difference between a process and a thread?",
        "Plan a weekend in Lisbon for me.",
        "How do vaccines work?",
        "Explain inflation to a ten-year-old.",
        "What should I think about before getting a dog?",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument(
        "--speculate",
        nargs="+",
        choices=["ngram", "int8", "int4"],
        default=["ngram", "int4"],
        help="int8 and int4 are the draft model at that width",
    )
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    target = load_executor(TARGET, kv_cache_tokens=KV_CACHE_TOKENS)
    with ExitStack() as stack:
        engines = {}
        for name in ("off", *arguments.speculate):
            speculate = name
            if name.startswith("int"):
                speculate = load_executor(DRAFT, quantize=name, kv_cache_tokens=KV_CACHE_TOKENS)
            # They take turns on one pool, so none may trust the pages that it left there.
            engine = InferenceEngine(target, speculate=speculate, prefix_cache=False)
            engines[name] = stack.enter_context(engine)
            run_together(engine, [chat("Tell me about bees.", max_tokens=12, temperature=0)])
        for workload in arguments.workload:
            for stream_count in arguments.streams:
                compare(engines, workload, stream_count, arguments)


def compare(
    engines: dict[str, InferenceEngine],
    workload: str,
    stream_count: int,
    arguments: argparse.Namespace,
) -> None:
    prompts = cycle(PROMPTS[workload])
    fields = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    rounds = []
    for number in range(arguments.rounds):
        texts = islice(prompts, stream_count)
        requests = [chat(text, seed=seed, **fields) for seed, text in enumerate(texts)]
        order = list(engines)[:: -1 if number % 2 else 1]
        runs = {name: run_together(engines[name], requests) for name in order}
        if any(run.token_ids != runs["off"].token_ids for run in runs.values()):
            raise SystemExit("Speculation changed an answer.")
        rounds.append(runs)
    for name in arguments.speculate:
        pairs = [(runs["off"], runs[name]) for runs in rounds]
        print_ratios(f"{workload}, {stream_count} streams, {name}", pairs)


if __name__ == "__main__":
    main()
