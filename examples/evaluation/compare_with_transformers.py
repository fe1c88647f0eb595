"""Runs lm-eval against a server, and checks each log-likelihood with transformers.

Usage, from the repository's root: compare_with_transformers.py URL MODEL
"""

import sys
from pathlib import Path

import lm_eval
import torch
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

TASK = "everyday_facts"
TOLERANCE_NATS = 1e-3  # For a server that runs with --dtype float32.


def main(url: str, name: str) -> None:
    evaluation = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"base_url": f"{url}/v1/completions", "model": name},
        tasks=[TASK],
        batch_size=4,
        task_manager=TaskManager(include_path=str(Path(__file__).parent), include_defaults=False),
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def log_likelihood(context: str, choice: str) -> float:
        token_ids = torch.tensor(tokenizer.encode(context + choice))
        logprobs = model(token_ids[None]).logits[0, :-1].log_softmax(-1)
        scores = logprobs.gather(1, token_ids[1:, None])
        return scores[len(tokenizer.encode(context)) - 1 :].sum().item()

    gaps = [
        abs(served - log_likelihood(*texts))
        for sample in evaluation["samples"][TASK]
        for texts, (served, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True)
    ]
    print(f"accuracy {evaluation['results'][TASK]['acc,none']:.2f}")
    print(f"{len(gaps)} log-likelihoods, at most {max(gaps):.1e} from transformers'")
    sys.exit(max(gaps) > TOLERANCE_NATS)


if __name__ == "__main__":
    main(*sys.argv[1:])
