"""tests/data/state-format-1 was written by the first release. Every later one must open it."""

import json
import shutil
from pathlib import Path

from ropeway import InferenceEngine
from ropeway.storage.directory import StateDirectory
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.kserve_in_process import LANGUAGE_MODEL, kserve

SAVED = Path(__file__).parents[1] / "data/state-format-1"
RESPONSE_ID = "resp_690fb00c59f44ae598c0b3d887d8551f"


def test_everything_in_it_is_there(tmp_path):
    # With new times, since records expire by their age.
    shutil.copytree(SAVED, tmp_path / "state", copy_function=shutil.copyfile)
    engine = InferenceEngine(ScriptedExecutor(TOKENIZER.encode("one"), identity=lambda: b"fake"))
    with (
        StateDirectory.open(tmp_path / "state") as directory,
        kserve([Path(__file__).parent / "models"], engine, state_directory=directory) as server,
    ):
        assert [server.grpc.total("sum", 1, id_) for id_ in (7, "seven")] == [71, 701]

        response = json.loads(server.fetch(f"/v1/responses/{RESPONSE_ID}")[1])
        assert response["output"][0]["content"][0]["text"] == "one"
        body = {"input": "blue", "previous_response_id": RESPONSE_ID}
        continued = json.loads(server.fetch("/v1/responses", body)[1])
        assert continued["usage"]["input_tokens"] > response["usage"]["total_tokens"]

        body = {"text_input": "two", "sequence_id": 7}
        answer = json.loads(server.fetch(f"/v2/models/{LANGUAGE_MODEL}/generate", body)[1])
        assert answer["num_input_tokens"] == len(TOKENIZER.encode("red green")) + 3

        blob = bytearray(6)
        assert directory.cache.read_into(bytes(range(32)), blob)
        assert blob == b"a page"
