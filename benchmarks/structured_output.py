"""Decode speed under a JSON schema, against the same prompts and lengths without one."""

import argparse
from dataclasses import replace

from paired_runs import KV_CACHE_TOKENS, TARGET, chat, print_ratios, run_together

from ropeway import Constraint, InferenceEngine

# Long free strings, so that forced tokens do little to hide the cost of the masks.
SCHEMA = {
    "type": "object",
    "properties": {"history": {"type": "string"}, "sights": {"type": "string"}},
    "required": ["history", "sights"],
    "additionalProperties": False,
}
CITIES = ["Lisbon", "Kyoto", "Cairo", "Lima", "Oslo", "Delhi", "Quebec", "Nairobi"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with InferenceEngine.from_pretrained(
        TARGET, kv_cache_tokens=KV_CACHE_TOKENS, speculate="off"
    ) as engine:
        for stream_count in arguments.streams:
            requests = [
                chat(
                    f"Describe the history and sights of {CITIES[seed % len(CITIES)]} at length.",
                    constraint=Constraint(json_schema=SCHEMA),
                    max_tokens=arguments.max_tokens,
                    temperature=0.7,
                    seed=seed,
                )
                for seed in range(stream_count)
            ]
            pairs = []
            for _ in range(arguments.rounds):
                constrained = run_together(engine, requests)
                free = [
                    replace(request, constraint=None, ignore_eos=True, max_tokens=len(token_ids))
                    for request, token_ids in zip(requests, constrained.token_ids, strict=True)
                ]
                pairs.append((run_together(engine, free), constrained))
            print_ratios(f"{stream_count} streams, JSON schema", pairs)


if __name__ == "__main__":
    main()
