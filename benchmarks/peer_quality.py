"""Prints how far each contender's logprobs are from those of transformers in float32.

    python benchmarks/peer_quality.py --peers "$PEERS" tests/data/prose.txt

Each is started as `compare.py` starts it for a prefill, so that its errors are those of the
settings that were timed. llama.cpp can't score a prompt, so a grammar makes it write the text.
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import numpy as np
from contenders import CONTENDERS, WIDTHS, Launch, Setting, UnavailableError
from processes import Server
from quality import compare, read_token_ids, reference_logprobs

from ropeway.bench.workloads import WORKLOADS

# ik_llama.cpp's server counts unlikely tokens twice in its softmax, so its logprobs are too low.
SCORED = [name for name in CONTENDERS if name != "ik_llama.cpp"]


def echoed_logprobs(client: httpx.Client, token_ids: list[int]) -> list[float]:
    body = {"prompt": token_ids, "max_tokens": 1, "echo": True, "logprobs": 1}
    body["model"] = client.get("/v1/models").json()["data"][0]["id"]
    (choice,) = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choice["logprobs"]["token_logprobs"][1:-1]


def forced_logprobs(client: httpx.Client, token_ids: list[int]) -> list[float]:
    first, *rest = token_ids
    grammar = "root ::= " + " ".join(f"<[{token_id}]>" for token_id in rest)
    body = {"prompt": [first], "grammar": grammar, "max_tokens": len(rest), "logprobs": 1}
    (choice,) = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    tokens = choice["logprobs"]["content"]
    if [token["id"] for token in tokens] != rest:
        raise SystemExit("The server did not keep to the text.")
    return [token["logprob"] for token in tokens]


async def score(name: str, launch: Launch, token_ids: list[int], log: Path) -> list[float]:
    if name == "openvino":
        request = json.dumps([0, token_ids, 0]) + "\n"
        return json.loads(subprocess.check_output(launch.command, input=request, text=True))
    async with AsyncExitStack() as stack:
        server = Server(launch, log)
        stack.push_async_callback(server.stop)
        await server.start()
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=None))
        return (forced_logprobs if name == "llama.cpp" else echoed_logprobs)(client, token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, help="a UTF-8 text file")
    parser.add_argument("--peers", type=Path, required=True, help="as for compare.py")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--gguf", help="a conversion of the model, for contenders to run instead")
    parser.add_argument("--widths", nargs="+", type=int, choices=WIDTHS, default=WIDTHS)
    parser.add_argument("--contenders", nargs="+", choices=SCORED, default=SCORED)
    parser.add_argument("--tokens", type=int, default=1000, help="how many to take from the file")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    token_ids = read_token_ids(options.model, options.file, options.tokens)
    (reference,) = reference_logprobs(options.model, [token_ids])
    log = Path(tempfile.mkdtemp()) / "servers.log"
    print(f"The servers log to {log}.\n")
    print("| Bits | Contender | Mean absolute logprob difference | Change in perplexity |")
    print("|--:|---|--:|--:|")
    for width in options.widths:
        model = options.gguf or options.model
        setting = Setting(model, options.peers.absolute(), options.threads, width)
        for name in options.contenders:
            try:
                launch = CONTENDERS[name](setting, WORKLOADS["prefill-2048"])
            except UnavailableError as error:
                print(f"| {width} | {name} | Not run: {error} | |")
                continue
            logprobs = np.array(asyncio.run(score(name, launch, token_ids, log)))
            difference, rise = compare(logprobs, reference)
            print(f"| {width} | {name} | {difference:.2g} | {rise:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
