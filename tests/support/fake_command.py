"""The `ropeway` command over a model without a neural network, which a test steers by stdin.

The model `slow-to-load` waits for a line before it has loaded. Any model waits for one in a step
whose tokens include `HELD`.
"""

import os

from ropeway.cli.main import main
from ropeway.engine.engine import InferenceEngine
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor

HELD = 99


def _hold(batch):
    if any(HELD in segment.token_ids for segment in batch.segments):
        os.read(0, 1)


def _from_pretrained(model, *, max_in_flight, **_):
    if model == "slow-to-load":
        # Imports run strings too, and Python takes special note of an interrupt within one.
        exec("os.write(2, b'loading'); os.read(0, 1)")
    executor = ScriptedExecutor(TOKENIZER.encode("one two"))
    executor.before_step = _hold
    return InferenceEngine(executor, max_in_flight)


if __name__ == "__main__":
    InferenceEngine.from_pretrained = _from_pretrained
    main()
