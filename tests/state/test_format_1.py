"""The first release wrote tests/data/state-format-1*. Every later one must open them."""

import json
import shutil
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from ropeway import InferenceEngine
from ropeway.server.access import ApiKeys
from ropeway.storage.directory import StateDirectory
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.triton_in_process import LANGUAGE_MODEL, kserve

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


@pytest.mark.parametrize(
    ("saved", "lives"),
    [
        ("one-key", [["k1", "k2"], ["k1"]]),
        ("one-key", [["k1"], ["k2", "k1"]]),
        ("two-keys", [["k1"]]),
    ],
)
def test_a_keys_sequences_go_on_beside_any_other_keys(tmp_path, saved, lives):
    """They are k1's, from when the model's folder had this README, which counted as the model."""
    shutil.copytree(f"{SAVED}-{saved}", tmp_path / "state", copy_function=shutil.copyfile)
    models = shutil.copytree(Path(__file__).parent / "models", tmp_path / "models")
    (models / "sum/README.md").write_text("A running sum.\n")
    path, body = f"/v2/models/{LANGUAGE_MODEL}/generate", {"text_input": "two", "sequence_id": 7}
    own, other = {"x-api-key": "k1"}, {"x-api-key": "k2"}
    for life, keys in enumerate(lives, start=1):
        engine = InferenceEngine(
            ScriptedExecutor(TOKENIZER.encode("one"), identity=lambda: b"fake")
        )
        with (
            StateDirectory.open(tmp_path / "state") as directory,
            kserve([models], engine, keys=ApiKeys(keys), state_directory=directory) as server,
        ):
            for id_ in (7, "seven", "7" * 128):
                if "k2" in keys:
                    with pytest.raises(InferenceServerException, match="START"):
                        server.grpc.total("sum", 1, id_, headers=other)
                assert server.grpc.total("sum", 1, id_, headers=own) == 70 + life
            assert server.fetch(path, body, other)[0] == (400 if "k2" in keys else 401)
            answer = json.loads(server.fetch(path, body, own)[1])
            assert answer["num_input_tokens"] == len(TOKENIZER.encode("red green")) + 3 * life
        (models / "sum/README.md").write_text("It no longer counts.\n")
