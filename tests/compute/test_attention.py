"""Paged attention and rotary positions, against the slow reference."""

import functools
import itertools

import numpy as np
import pytest

from ropeway.compute.cache_groups import group_caches
from ropeway.compute.cpu import _native
from ropeway.compute.program import Matrix, Norm, Program, QueryGrowth, Value
from tests.support import slow_kernels
from tests.support.kernel_rig import Rig, end_with_probe, noise, program_fed_with, segment, weight

# For values near 1. Queries, keys, shares and values are each rounded once to the format.
TOLERANCE = {"float32": 32 * 2**-24 * 4, "bfloat16": 8 * 2**-8, "int8": 8 * 2**-7}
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
    rig = Rig(program, instruction_set, threads=2, page_count=50, kv=kv_format)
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
    actual = Rig(program, instruction_set, kv=kv_format).probe(segment([0] * 300))
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE[kv_format])


@pytest.mark.parametrize("kv_format", TOLERANCE)
def test_nan_in_one_request_reaches_no_other(instruction_set, kv_format):
    heads = noise(np.random.default_rng(4), 24, 3, 8)
    heads[21] = np.nan
    rig = Rig(attention_case(heads, 1, 1)[0], instruction_set, kv=kv_format)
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
    rig = Rig(attention_case(heads, 1, 1)[0], instruction_set, kv=kv_format)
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
    actual = Rig(end_with_probe(program, output), instruction_set, kv=kv_format).probe(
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
    rig = Rig(program, instruction_set, kv=kv_format)
    actual = rig.probe(segment([0] * 40, targets=[0] * 5))
    np.testing.assert_allclose(actual, expected[-5:], atol=TOLERANCE[kv_format])


def test_layers_of_two_widths_fill_pages_of_one_size():
    program = Program(16)
    for head_dim, window in ([(256, 8)] * 4 + [(512, None)]) * 3:
        program.attention(
            Value(3 * head_dim), head_count=1, kv_head_count=1, scale=1, window=window
        )
    assert group_caches(program).windows == (8, 8, None)


def test_int8_keys_bear_an_outlier_channel(instruction_set):
    heads = noise(np.random.default_rng(7), 100, 3, 64)
    heads[:, 0, 5], heads[:, 1, 5] = 0, 40
    program, expected = attention_case(heads, 1, 1)
    actual = Rig(program, instruction_set, kv="int8").probe(segment([0] * 100))
    # Rounded as they come, with a step of 40 / 127, the keys would make this about 0.08.
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


def test_int8_pages_take_about_half_the_bytes():
    program = attention_case(np.zeros((1, 3 * 96, 64), np.float32), 96, 96)[0]
    int8, bfloat16 = (
        Rig(program, "portable", page_count=1, kv=name).kv_memory.nbytes
        for name in ("int8", "bfloat16")
    )
    assert int8 < 0.54 * bfloat16


@functools.cache
def program_of_token_ids(window):
    """Six query heads on two KV heads, which each token id has its own of."""
    program = Program(2048)
    heads = program.embed(weight(noise(np.random.default_rng(8), 64, 10 * 10)))
    output = program.attention(heads, head_count=6, kv_head_count=2, scale=0.3, window=window)
    program.linear(output, Matrix((weight(np.zeros((64, output.width))),)))
    return program


@pytest.mark.parametrize("kv_format", TOLERANCE)
def test_every_instruction_set_gives_the_same_pages_and_bits(kv_format):
    token_ids = np.random.default_rng(9).integers(64, size=300).tolist()
    results = set()
    for name in _native.instruction_sets():
        rig = Rig(program_of_token_ids(100), name, page_count=19, kv=kv_format)
        results.add((rig.probe(segment(token_ids)).tobytes(), rig.kv_memory.tobytes()))
    assert len(results) == 1


@pytest.mark.parametrize("kv_format", TOLERANCE)
@pytest.mark.parametrize(("threads", "window"), [(1, None), (3, None), (16, None), (3, 600)])
def test_streams_that_share_pages_get_the_bits_they_get_alone(threads, window, kv_format):
    random = np.random.default_rng(10)
    name = _native.instruction_sets()[0]
    alone, together = (
        Rig(program_of_token_ids(window), name, threads=count, kv=kv_format)
        for count in (1, threads)
    )
    free_pages = iter(range(256))

    def extended(pages, token_count):
        """`pages` and some more, which both rigs fill with `token_count` tokens."""
        start = 16 * len(pages)
        pages = [*pages, *itertools.islice(free_pages, token_count // 16)]
        for rig in (alone, together):
            rig.run(segment(random_ids[:token_count], start, pages, targets=[]))
        random.shuffle(random_ids)
        return pages

    random_ids = random.integers(64, size=800).tolist()
    trunk = extended([], 800)
    branch, other = extended(trunk[:16], 288), extended([], 512)
    # This has the trunk's last page in every block, and one page of its own before that.
    lookalike = [*trunk[:40], other[0], *trunk[41:]]
    tables = [trunk] * 9 + [trunk[:48], trunk[:33], branch, branch, other, other, lookalike, []]
    streams = [
        segment(
            random.integers(64, size=(1, 5, 1, 16)[index % 4]).tolist(),
            16 * len(pages),
            [*pages, next(free_pages)],
        )
        for index, pages in enumerate(tables)
    ]
    # The last token of a block, all of whose keys are then shared.
    streams += [segment([3], 511, other)] * 2
    random.shuffle(order := list(range(len(streams))))
    actual = together.probe(*(streams[index] for index in order))
    alone.run(streams[-1])
    expected = np.concatenate([alone.probe(streams[index]) for index in order])
    np.testing.assert_array_equal(actual, expected)
    assert np.isfinite(actual).all()
