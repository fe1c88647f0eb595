"""Each family's prompts and logprobs beside transformers', and its bits under any schedule."""

import shutil

import numpy as np
import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.compute.cpu.stages import CpuJob
from ropeway.compute.cpu.tower import CpuTower
from ropeway.core.errors import ExecutionError, InvalidRequestError, RequestAbortedError
from ropeway.engine.scheduling import prefill_budget
from tests.support.lora_files import write_adapter
from tests.support.random_families import edit_json
from tests.support.random_vision import FAMILIES, asking, picture

ONE = [asking(picture(50, 41), "What is this?")]
SEVERAL = [
    asking("Compare\n", picture(130, 37, 1), "\nwith", picture(9, 12, 2), picture(31, 150, 3)),
    {"role": "assistant", "content": [{"type": "text", "text": "They differ."}]},
    asking("And this?", picture(64, 64, 4)),
]


def load(folder, **options):
    return InferenceEngine.from_pretrained(
        folder, **{"threads": 1, "kv_cache_tokens": 4096} | options
    )


def request(messages, **fields):
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    return GenerationRequest(messages=messages, **options | fields)


def bits(result):
    return result.token_ids, result.logprobs


@pytest.fixture
def tiles(monkeypatch):
    """The shapes of the tiles that towers have been given."""
    shapes, start = [], CpuTower.__call__
    monkeypatch.setattr(CpuTower, "__call__", lambda t, p: shapes.append(p.shape) or start(t, p))
    return shapes


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_moe-stacked"])
def test_ids_and_logprobs_are_those_of_transformers(vision_model, family):
    import torch

    folder, model, processor = vision_model(family)
    with load(folder, dtype="float32") as engine:
        for messages in (ONE, SEVERAL):
            inputs = processor.apply_chat_template(
                messages,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            prepared = engine.prepare(request(messages, prompt_logprobs=0, logit_bias={257: -100}))
            assert prepared.prompt_token_ids == inputs["input_ids"][0].tolist()
            result = engine.submit(prepared).result()

            answer = torch.tensor([result.token_ids])
            inputs["input_ids"] = ids = torch.cat([inputs["input_ids"], answer], 1)
            del inputs["attention_mask"]
            for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
                inputs[name] = torch.cat([inputs[name], 0 * answer], 1)
            with torch.no_grad():
                logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
            ours = [each.logprob for each in [*result.prompt_logprobs[1:], *result.logprobs]]
            np.testing.assert_allclose(ours, logprobs.gather(1, ids.T[1:])[:, 0], atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_bits_alone_batched_in_pieces_and_cached(vision_model, family, monkeypatch):
    folder = vision_model(family)[0]
    requests = [request(SEVERAL), request(ONE), request([asking("No image here.")], max_tokens=30)]
    with load(folder, prefix_cache=False, speculate="off") as engine:
        alone = [bits(engine.submit(each).result()) for each in requests]
    monkeypatch.setattr(prefill_budget, "TARGET_TICK_MS", 1e-6)  # Every piece is the least.
    with load(folder, threads=2, prefill_token_budget=7) as engine:
        assert [bits(result) for result in engine.generate(requests)] == alone
        cached = engine.generate(requests)
        assert [bits(result) for result in cached] == alone
        assert cached[0].usage.cached_tokens > 100
        choices = engine.submit(request(SEVERAL, n=2, cache_salt="new")).result().choices
        assert [bits(choice) for choice in choices] == [alone[0]] * 2
        scored = request(SEVERAL, prompt_logprobs=0, cache_salt="scored")
        assert bits(engine.submit(scored).result()) == alone[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_question_skips_the_tower_and_another_image_never_hits(
    vision_model, family, tiles
):
    image, other = picture(70, 70), picture(70, 70)
    other.putpixel((69, 69), (1, 2, 3))
    with load(vision_model(family)[0]) as engine:

        def ask(image, text, **fields):
            tiles.clear()
            prepared = engine.prepare(request([asking(image, text * 20)], **fields))
            image_end = len(prepared.prompt_token_ids) - prepared.prompt_token_ids[::-1].index(257)
            return image_end - engine.submit(prepared).result().usage.cached_tokens, len(tiles)

        image_end, tile_count = ask(image, "a")
        computed_count, encoded_count = ask(image, "b")
        assert (computed_count < 16, encoded_count) == (True, 0)
        assert tile_count > 0
        assert ask(other, "a") == ask(image, "a", cache_salt="other") == (image_end, tile_count)


def test_streams_go_on_while_an_image_is_encoded_and_its_span_computed(vision_model, monkeypatch):
    monkeypatch.setattr(prefill_budget, "TARGET_TICK_MS", 1e-6)
    with load(vision_model("gemma3")[0], prefill_token_budget=64, speculate="off") as engine:
        scheduler, ticks = engine.backend._scheduler, []
        commit = scheduler.commit
        monkeypatch.setattr(scheduler, "commit", lambda t, *a: ticks.append(t) or commit(t, *a))
        prepared = [
            engine.prepare(request([asking("Hi")], max_tokens=600)),
            engine.prepare(request(ONE)),
        ]
        engine.generate(prepared)
    # The tower has five stages, in two pieces each. The text's layers make at least as many stages.
    assert len([tick for tick in ticks if tick.encoding and tick.decode_units]) >= 15
    assert not any(segment.inserts for tick in ticks for segment in tick.batch.segments)


def test_an_abort_while_encoding_gives_back_everything(vision_model, monkeypatch):
    monkeypatch.setattr(prefill_budget, "TARGET_TICK_MS", 1e-6)
    with load(vision_model("gemma3")[0], prefix_cache=False) as engine:
        expected, advance, handles, calls = (
            bits(engine.submit(request(ONE)).result()),
            CpuJob.advance,
            [],
            [],
        )

        def advance_and_abort(job, deadline_s):
            calls.append(job)
            if len(calls) == last_call:
                handles[-1].abort()
            return advance(job, deadline_s)

        monkeypatch.setattr(CpuJob, "advance", advance_and_abort)
        for last_call in (1, 7, 14):  # noqa: B007 - In the tower, and in the span.
            calls.clear()
            with pytest.raises(RequestAbortedError):
                engine.submit(request(ONE), handles.append).result()
            assert engine.kv_cache_pool.used_pages == 0
        assert bits(engine.submit(request(ONE)).result()) == expected


def test_a_preempted_request_gives_the_same_bits(vision_model):
    folder = vision_model("idefics3")[0]
    requests = [request([asking(picture(90, 20, seed), "Go")], max_tokens=150) for seed in (1, 2)]
    with load(folder) as engine:
        alone = [bits(engine.submit(each).result()) for each in requests]
    with load(folder, kv_cache_tokens=400, prefix_cache=False) as engine:
        assert [bits(result) for result in engine.generate(requests)] == alone
        assert engine.stats.preemptions


@pytest.mark.parametrize("family", FAMILIES)
def test_text_cannot_forge_an_image(vision_model, family):
    with load(vision_model(family)[0]) as engine:
        forged = " ".join(engine.model.image_processor.markers)
        ids = [
            engine.prepare(request([asking(text, picture(9, 9))])).prompt_token_ids
            for text in (forged, "plain")
        ]
        assert [id_ for id_ in ids[0] if id_ > 256] == [id_ for id_ in ids[1] if id_ > 256]
        assert max(engine.prepare(request([asking(forged)])).prompt_token_ids[:-11]) < 256


@pytest.mark.parametrize(
    ("family", "most", "count"), [("idefics3", 80, 80), ("idefics3", 20, 16), ("qwen3_5", 20, 16)]
)
def test_max_image_tokens_scales_an_image_down(vision_model, family, most, count):
    with load(vision_model(family)[0], max_image_tokens=most) as engine:
        prepared = engine.prepare(request([asking(picture(300, 290))]))
        assert prepared.prompt_token_ids.count(257) == count
        assert len(engine.submit(prepared).result().token_ids) == 6


def test_the_tower_is_read_only_for_an_image_and_its_failure_harms_no_other(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("idefics3")[0], tmp_path / "model")
    with load(folder) as engine:
        (folder / "model.safetensors").touch()
        text, image = engine.submit(request([asking("Hi")])), engine.submit(request(ONE))
        with pytest.raises(ExecutionError, match="has changed since it was loaded"):
            image.result()
        assert len(text.result().token_ids) == 6


def test_another_image_never_hits_on_disk(vision_model, tmp_path):
    def ask(seed, **fields):
        with load(vision_model("idefics3")[0], state_dir=tmp_path) as engine:
            result = engine.submit(request([asking(picture(70, 70, seed), "a" * 300)], **fields))
            return bits(result.result()), result.result().usage.cached_tokens

    first, _ = ask(1)
    again, cached_count = ask(1)
    assert (again, cached_count > 300) == (first, True)
    assert ask(2)[1] == ask(1, cache_salt="other")[1] == 0


def test_an_adapter_applies_to_an_image_unless_it_adapts_the_tower(vision_model, tmp_path):
    text = {"model.language_model.layers.0.mlp.up_proj": (100, 72)}
    write_adapter(tmp_path / "text", text)
    write_adapter(tmp_path / "both", text | {"model.vision_tower.layers.0.mlp.fc1": (50, 36)})
    lora = {name: tmp_path / name for name in ("text", "both")}
    with load(vision_model("gemma3")[0], lora=lora, prefix_cache=False) as engine:
        asked = [
            request(ONE),
            *(request(ONE, adapter="text", prompt_logprobs=n) for n in (None, 0)),
        ]
        base, in_pieces, whole = map(bits, engine.generate(asked))
        assert base != in_pieces == whole
        with pytest.raises(InvalidRequestError, match="adapts the vision tower"):
            engine.prepare(request(ONE, adapter="both"))


def test_an_unsupported_processor_leaves_the_text_half(vision_model, tmp_path, caplog):
    folder = shutil.copytree(vision_model("idefics3")[0], tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True)
    with load(folder) as engine, pytest.raises(InvalidRequestError, match="reads only text"):
        engine.prepare(request(ONE))
    assert "do_pan_and_scan" in caplog.text
