"""Paged attention and rotary positions, against the slow reference."""

import functools

import numpy as np
import pytest

from ropeway.compute.cache_groups import group_caches
from ropeway.compute.program import Norm, Program, QueryGrowth, Value
from tests.support import slow_kernels
from tests.support.kernel_rig import Rig, end_with_probe, noise, program_fed_with, segment, weight

# For values near 1. Queries, keys, shares and values are each rounded once to the format.
TOLERANCE = {"float32": 32 * 2**-24 * 4, "bfloat16": 8 * 2**-8}
ROPE_SCALE = 1.1


def attention_case(heads, head_count, kv_head_count, rope=False):
    """A program that attends over `heads`, [position, head, dim], and its right answer."""
    head_dim = heads.shape[2]
    program, value = program_fed_with(heads.reshape(len(heads), -1))
    frequencies = np.geomspace(1, 1e-4, max(head_dim // 2, 1), dtype=np.float32)
    output = program.attention(
        value,
        head_count=head_count,
        kv_head_count=kv_head_count,
        scale=head_dim**-0.5,
        angles=program.angles(frequencies, ROPE_SCALE) if rope else None,
    )
    queries, keys, values = np.split(
        heads.astype(np.float64), [head_count, head_count + kv_head_count], axis=1
    )
    if rope:
        queries, keys = (slow_kernels.rotate(x, frequencies, ROPE_SCALE) for x in (queries, keys))
    expected = slow_kernels.attend(queries, keys, values, head_dim**-0.5)
    return end_with_probe(program, output), expected


@functools.cache
def long_case(head_count, kv_head_count, head_dim, rope):
    """The slow reference is worked out once, for every instruction set and format."""
    random = np.random.default_rng(2)
    heads = noise(random, 530, head_count + 2 * kv_head_count, head_dim)
    return *attention_case(heads, head_count, kv_head_count, rope), random.permutation(50).tolist()


@pytest.mark.parametrize("kv_format", TOLERANCE)
@pytest.mark.parametrize(
    ("head_count", "kv_head_count", "head_dim", "rope"),
    [
        (1, 1, 1, False),
        (2, 2, 7, False),
        (6, 2, 22, True),
        (3, 1, 64, True),
        (17, 1, 16, True),
        (2, 1, 81, False),
        (1, 1, 512, True),
    ],
)
def test_attention_over_scattered_pages(
    instruction_set, kv_format, head_count, kv_head_count, head_dim, rope
):
    program, expected, pages = long_case(head_count, kv_head_count, head_dim, rope)
    rig = Rig(program, instruction_set, kv_format, threads=2, page_count=50)
    # Chunks end just before, on and just after the ends of pages and of blocks of keys.
    ends = [1, 15, 16, 17, 40, 255, 256, 257, 511, 513, 514, 530]
    chunks = [
        rig.probe(segment([0] * (end - start), start, pages))
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=TOLERANCE[kv_format])
    # Late outputs average many values and so are small: they must be as right for their size.
    late_error = np.linalg.norm(chunks[-1] - expected[-16:]) / np.linalg.norm(expected[-16:])
    assert late_error <= TOLERANCE[kv_format] / 2


@pytest.mark.parametrize("kv_format", TOLERANCE)
@pytest.mark.parametrize("loud_position", [0, 255, 256, 299])
def test_one_huge_score_takes_all_the_weight(instruction_set, kv_format, loud_position):
    heads = noise(np.random.default_rng(3), 300, 3, 8)
    heads[:, 0], heads[:, 1] = 100, -100
    heads[loud_position, 1] = 100
    program, expected = attention_case(heads, 1, 1)
    actual = Rig(program, instruction_set, kv_format).probe(segment([0] * 300))
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE[kv_format])


@pytest.mark.parametrize("kv_format", TOLERANCE)
def test_nan_in_one_request_reaches_no_other(instruction_set, kv_format):
    heads = noise(np.random.default_rng(4), 24, 3, 8)
    heads[21] = np.nan
    rig = Rig(attention_case(heads, 1, 1)[0], instruction_set, kv_format)
    healthy = segment([0] * 21, pages=[2, 3])
    alone = rig.probe(healthy)
    together = rig.probe(segment([0] * 24), healthy)
    assert np.isnan(together[21:24]).all()
    assert together[24:].tolist() == alone.tolist()


@pytest.mark.parametrize("kv_format", TOLERANCE)
@pytest.mark.parametrize("position", [20, 21])
def test_nan_in_a_later_token_reaches_no_earlier_one(instruction_set, kv_format, position):
    heads = noise(np.random.default_rng(4), 24, 3, 8)
    heads[position] = np.nan
    rig = Rig(attention_case(heads, 1, 1)[0], instruction_set, kv_format)
    without = rig.probe(segment([0] * position))
    assert rig.probe(segment([0] * 24))[:position].tolist() == without.tolist()


@pytest.mark.parametrize("kv_format", TOLERANCE)
def test_sinks_growing_queries_and_normalized_values(instruction_set, kv_format):
    heads = noise(np.random.default_rng(5), 270, 8, 10)
    sinks = np.array([-200, 0.5, 4, 200], np.float32)
    program, value = program_fed_with(heads.reshape(270, -1))
    output = program.attention(
        value,
        head_count=4,
        kv_head_count=2,
        scale=0.2,
        value_norm=Norm(weight(np.full(10, 0.9)), 1e-6),
        sinks=weight(sinks),
        query_growth=QueryGrowth(0.3, 100),
    )
    queries, keys, values = np.split(heads.astype(np.float64), [4, 6], axis=1)
    queries = queries * (1 + 0.3 * np.log1p(np.arange(270) // 100))[:, None, None]
    values = 0.9 * values / np.sqrt(np.square(values).mean(axis=2, keepdims=True) + 1e-6)
    expected = slow_kernels.attend(queries, keys, values, 0.2, sinks=sinks)
    actual = Rig(end_with_probe(program, output), instruction_set, kv_format).probe(
        segment([0] * 270)
    )
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE[kv_format])


@pytest.mark.parametrize("kv_format", TOLERANCE)
def test_a_layer_reads_the_keys_and_values_of_an_earlier_one(instruction_set, kv_format):
    random = np.random.default_rng(6)
    heads, other_heads, queries = (noise(random, 40, count, 8) for count in (3, 3, 2))
    program, value = program_fed_with(heads.reshape(40, -1))

    def fed_with(rows):
        return program.embed(weight(np.zeros((1, rows[0].size))), weight(rows.reshape(40, -1)))

    shape = {"head_count": 1, "kv_head_count": 1, "scale": 0.3, "window": 9}
    source = program.attention(value, **shape)
    program.attention(fed_with(other_heads), **shape)
    end_with_probe(program, program.attention_over(source, fed_with(queries)))
    assert len(group_caches(program).group_by_op) == 2
    expected = slow_kernels.attend(queries, heads[:, 1:2], heads[:, 2:], 0.3, window=9)
    rig = Rig(program, instruction_set, kv_format)
    actual = rig.probe(segment([0] * 40, targets=[0] * 5))
    np.testing.assert_allclose(actual, expected[-5:], atol=TOLERANCE[kv_format])


def test_layers_of_two_widths_fill_pages_of_one_size():
    program = Program(16)
    for head_dim, window in ([(256, 8)] * 4 + [(512, None)]) * 3:
        program.attention(
            Value(3 * head_dim), head_count=1, kv_head_count=1, scale=1, window=window
        )
    assert group_caches(program).windows == (8, 8, None)
