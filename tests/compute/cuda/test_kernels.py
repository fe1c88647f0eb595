"""Each kernel against a slow reference: on a GPU if there is one, or else in the interpreter."""

import numpy as np
import pytest
import torch

from ropeway.compute.batch import NO_TOKEN, SAMPLE, Sampling, Segment, StepResult
from ropeway.compute.cuda import layout
from ropeway.compute.cuda.kernels import attention, products, rows, sampling
from ropeway.compute.cuda.kernels.cache import LayerCache, store_heads
from ropeway.compute.program import Attention, Value
from tests.support import slow_kernels as slow

# The interpreter's bfloat16 is wrong, so float16 stands in for it there.
DTYPES = [
    (torch.float32, 2e-5),
    (torch.float16, 4e-3),
    pytest.param(torch.bfloat16, 3e-2, marks=pytest.mark.gpu),
]
VOCAB_SIZE = 300


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def exactly(tensor):
    return tensor.cpu().double().numpy()


def sections(on_device, segments, heads_per_kv_head=1):
    shape, words = layout.Layout(VOCAB_SIZE, heads_per_kv_head, 100).write(segments)
    words, ends = on_device(words), (0, *shape.section_ends)
    widths = layout.ROW_WORDS, layout.TILE_WORDS, layout.TARGET.itemsize // 4
    return words, *(words[ends[i] : ends[i + 1]].view(-1, widths[i]) for i in range(3))


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    ("input_count", "activation", "gated"),
    [(70, "silu", True), (70, "gelu", False), (512, "gelu_tanh", True), (1024, "relu", False)],
)
def test_products(on_device, dtype, tolerance, input_count, activation, gated):
    weights = on_device(noise(74, input_count) / input_count**0.5, dtype)
    matrix = products.DeviceMatrix(weights, on_device(noise(74, seed=1)), gated)
    assert matrix.split_count == max(1, input_count // 256)
    inputs, residual = on_device(noise(384, input_count, seed=2), dtype), noise(384, 74 >> gated)
    partials = on_device(np.full(matrix.partial_floats + 1, np.nan, np.float32))

    def multiplied(count):
        output = on_device(residual.copy())
        products.multiply(matrix, inputs, output, partials, count, activation, accumulate=True)
        return exactly(output)[:count]

    sums = exactly(inputs) @ exactly(weights).T + exactly(matrix.biases)
    activate = slow.ACTIVATIONS[activation]
    expected = residual + (activate(sums[:, ::2]) * sums[:, 1::2] if gated else activate(sums))
    whole = multiplied(300)
    np.testing.assert_allclose(whole, expected[:300], rtol=0, atol=tolerance)
    for count in (1, 70):
        np.testing.assert_array_equal(multiplied(count), whole[:count])


@pytest.mark.parametrize("subtract_mean", [False, True])
def test_embedding_and_norm(on_device, subtract_mean):
    _, row_records, _, targets = sections(on_device, [Segment([7, 0, ~1], 5, [0], [9], Sampling())])
    table, hidden = noise(VOCAB_SIZE, 70), on_device(np.zeros((3, 70), np.float32))
    outcomes = on_device(np.full((2, layout.OUTCOME_WORDS), 4, np.int32))
    for by_position, scale in [(False, 3), (True, 1)]:
        options = {"by_position": by_position, "accumulate": by_position, "scale": scale}
        rows.embed(on_device(table), row_records, outcomes, hidden, **options)
    np.testing.assert_allclose(exactly(hidden), 3 * table[[7, 0, 4]] + table[5:8], atol=1e-6)

    gains, biases = noise(2, 70, seed=1)
    norm = rows.DeviceNorm(on_device(gains), on_device(biases), 0.1, subtract_mean)
    expected = slow.normalize(exactly(hidden), gains, 0.1, biases, subtract_mean)
    output = torch.ones_like(hidden)
    rows.normalize(norm, hidden, output, 3, accumulate=True)
    rows.normalize(norm, hidden, output, 1, targets=targets)
    np.testing.assert_allclose(exactly(output), [expected[2], *(1 + expected[1:])], atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("window", [None, 37])
def test_attention(on_device, dtype, tolerance, window):
    """The first tokens only fill the cache. The last cross from one split of keys to the next."""
    head_count, dim, rotated, length, first = 6, 22, 12, 266, 240
    op = Attention(Value(0), Value(0), Value(rotated), head_count, 2, dim, 0.3, window, None, None)
    heads = exactly(on_device(noise(length, head_count + 4, dim), dtype))
    gains, frequencies = 1 + 0.2 * noise(2, dim, seed=1), np.abs(noise(rotated // 2, seed=2))
    norms = [rows.DeviceNorm(on_device(each), None, 0.01, False) for each in gains]

    def prepared(part, gain):
        normed = slow.normalize(part.reshape(-1, dim), gain, 0.01).reshape(part.shape)
        return np.dstack(
            [slow.rotate(normed[..., :rotated], frequencies, 1.1), normed[..., rotated:]]
        )

    keys, values = prepared(heads[:, 6:8], gains[1]), heads[:, 8:]
    expected = slow.attend(prepared(heads[:, :6], gains[0]), keys, values, 0.3, window)
    page_ids = np.random.default_rng(0).permutation(17)
    pages = np.full((17 * 16, 2, 2, dim), np.nan, np.float32)
    held = np.arange(first - (window or first + 1) + 1, first)
    pages[page_ids[held // 16] * 16 + held % 16] = np.stack([keys, values], 2)[held]
    pages = on_device(pages.reshape(17, 16, -1, dim).swapaxes(1, 2).reshape(17, -1), dtype)
    cache = LayerCache(pages, 0, 0, 1)

    def attended(start, end, targets):
        segment = Segment([0] * (end - start), start, page_ids, targets, Sampling())
        words, row_records, tiles, _ = sections(on_device, [segment], 3)
        angles = on_device(np.zeros((len(row_records), rotated), np.float32))
        rows.angles(on_device(np.stack([frequencies] * 2)), 1.1, row_records, angles)
        queries, output = on_device(np.zeros((2, end - start, head_count * dim)), dtype)
        inputs = on_device(heads[start:end], dtype)
        store_heads(op, norms, cache, words, row_records, inputs, angles, queries)
        partials = on_device(np.full(20_000, np.nan, np.float32)) if targets else None
        attention.attend(op, cache, words, row_records, tiles, queries, partials, output)
        return exactly(output)

    whole = attended(first, length, [])
    np.testing.assert_allclose(whole, expected[first:], rtol=0, atol=tolerance)
    np.testing.assert_array_equal(attended(255, 258, [SAMPLE] * 3), whole[15:18])


def decided(on_device, logits, segments):
    words, _, _, targets = sections(on_device, segments)
    planes = on_device(np.stack([np.resize(logits, (len(targets), VOCAB_SIZE))] * 2))
    outcomes = on_device(np.zeros((len(targets), layout.OUTCOME_WORDS), np.int32))
    sampling.decide(words, targets, planes, outcomes)
    result = StepResult([], [], [])
    layout.read_outcomes(segments, outcomes.cpu().numpy(), result)
    return result


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK_TOKENS", 256)


def test_logprobs(on_device):
    logits = 3 * noise(3, VOCAB_SIZE)
    logits[0, [290, 8]], logits[2, 100] = 20, np.nan
    segment = Segment([1] * 3, 0, [0], [SAMPLE, 299, SAMPLE], Sampling(top_logprob_count=4))
    result, expected = decided(on_device, logits, [segment]), slow.log_softmax(logits)
    assert result.token_ids == [8, 299, NO_TOKEN]
    np.testing.assert_allclose(result.logprobs[:2], expected[[0, 1], [8, 299]], atol=1e-5)
    for top, row in zip(result.top_logprobs[:2], expected, strict=False):
        likeliest = np.argsort(-row, kind="stable")[:4]
        np.testing.assert_allclose(top, np.stack([likeliest, row[likeliest]], 1), atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.5},
        {"temperature": 2, "top_k": 5},
        {"temperature": 3, "top_k": 40, "top_p": 0.3},
        {"temperature": 2, "min_p": 0.4},
        {"temperature": 1, "top_p": 1e-9},
        {"logit_bias": [(270, 6.0)], "repetition_penalty": 3, "frequency_penalty": 0.5},
        {"suppressed_ids": range(0, VOCAB_SIZE, 2), "suppressed_until": 9},
    ],
    ids=lambda fields: " ".join(fields),
)
def test_sampling(on_device, fields):
    logits = 2 * noise(4, VOCAB_SIZE, seed=3)
    settings = Sampling(seed=2**64 - 5, choice=1, prompt_length=3, **fields)
    history = [*logits.argmax(1).tolist(), 270, 270, 5, 5, 6, 7]
    masks = [None, None, np.full(9, 0x0F0F00FF, np.int32), None]
    segment = Segment(history[6:], 6, [0], [SAMPLE] * 4, settings, history, masks)
    expected = [
        slow.sample(logits[row], settings, history[: 7 + row], masks[row]) for row in range(4)
    ]
    assert decided(on_device, logits, [segment]).token_ids == expected


def test_with_every_token_ruled_out_there_is_none(on_device):
    segment = Segment([1], 0, [0], [SAMPLE], Sampling(1.0), masks=[np.zeros(10, np.int32)])
    assert decided(on_device, noise(1, VOCAB_SIZE), [segment]).token_ids == [NO_TOKEN]
