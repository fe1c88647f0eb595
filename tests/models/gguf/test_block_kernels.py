"""The grouped kernels of every instruction set, against the `gguf` package's dequantizer."""

import itertools

import gguf
import numpy as np
import pytest

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.blocks import block_weight, grouped_shape, with_inputs_reordered
from ropeway.compute.program import Matrix, Program
from ropeway.core.errors import ModelLoadError
from tests.support.kernel_rig import (
    Rig,
    assert_few_rows_match_many,
    end_with_probe,
    noise,
    program_fed_with,
    segment,
    weight,
)

TYPES = list(_native.BlockType.__members__)
# Where the high bytes of a block's float16 are, if not at 1. MXFP4 has an exponent instead.
_FACTOR_BYTES = {
    **{name: [1, 3] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    "Q2_K": [81, 83],
    "Q3_K": [109],
    "Q6_K": [209],
    "MXFP4": [0],
}
_seeds = itertools.count()

every_type = pytest.mark.parametrize("type_name", TYPES)
every_instruction_set = pytest.mark.parametrize("instruction_set", _native.instruction_sets())


def random_blocks(type_name, row_count, width, high_byte=None):
    """Any bytes at all, but for float16 scales that are small, and often subnormal or negative."""
    seed, kind = next(_seeds), gguf.GGMLQuantizationType[type_name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (row_count, width // block_values, block_bytes)
    blocks = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    blocks[..., _FACTOR_BYTES.get(type_name, [1])] &= 0x8F
    if type_name == "MXFP4":
        blocks[..., 0] = 110 + blocks[..., 0] % 16
    if high_byte:
        blocks[-1, -1, _FACTOR_BYTES.get(type_name, [1])[-1]] = high_byte
    blocks = blocks.reshape(row_count, -1)
    stored = block_weight(f"blocks{seed}", (row_count, width), type_name, lambda: blocks)
    return stored, None if high_byte else gguf.dequantize(blocks, kind)


def width_for(type_name):
    return 512 if type_name.endswith(("K", "XS")) else 96  # An odd number of groups is padded.


def exact_inputs(row_count, width):
    """Rounding each group to 8 bits leaves these as they are."""
    random = np.random.default_rng(0)
    levels = random.integers(-127, 128, size=(row_count, width // 32, 32))
    levels[..., 5] = random.choice([-127, 127], size=levels.shape[:2])
    steps = 2.0 ** random.integers(-8, 0, size=(*levels.shape[:2], 1))
    return (levels * steps).reshape(row_count, width).astype(np.float32)


def rig_for(matrix, inputs, instruction_set, threads=1):
    program, value = program_fed_with(inputs)
    end_with_probe(program, program.linear(value, matrix))
    return Rig(program, instruction_set, "bfloat16", threads)


def multiply(matrix, inputs, instruction_set):
    return rig_for(matrix, inputs, instruction_set).probe(segment([0] * len(inputs)))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@every_type
def test_dequantizing_is_exact(type_name):
    stored, values = random_blocks(type_name, 5, width_for(type_name))
    np.testing.assert_array_equal(stored.read(), values)


@every_type
@every_instruction_set
def test_a_table_gives_its_rows_exactly(type_name, instruction_set):
    stored, values = random_blocks(type_name, 37, width_for(type_name))
    program = Program(64)
    program.linear(program.embed(stored), Matrix((stored,)))
    rig = Rig(program, instruction_set, "bfloat16")
    np.testing.assert_array_equal(rig.probe(segment(range(37))), values)


@every_type
@every_instruction_set
def test_products_use_the_very_weights_of_the_file(type_name, instruction_set):
    stored, values = random_blocks(type_name, 75, width_for(type_name))
    inputs, biases = exact_inputs(29, width_for(type_name)), np.linspace(-1, 1, 75)
    outputs = multiply(Matrix((stored,), (weight(biases),)), inputs, instruction_set)
    assert_close(outputs, inputs.astype(np.float64) @ values.T + biases)


@every_instruction_set
@pytest.mark.parametrize(
    ("bands", "gated"),
    [
        ([("Q4_K", 48), ("Q8_0", 16), ("Q6_K", 21)], False),
        ([("Q5_K", 7), ("Q5_K", 9), ("Q4_1", 3)], False),
        ([("Q4_K", 70), ("Q5_0", 70)], True),
    ],
)
def test_a_stack_may_mix_types(bands, gated, instruction_set):
    stored, values = zip(*(random_blocks(*band, 256) for band in bands), strict=True)
    matrix, inputs = Matrix(stored, gated=gated), exact_inputs(3, 256)
    expected = inputs.astype(np.float64) @ np.concatenate(values).T
    assert grouped_shape(matrix)
    assert_close(
        multiply(matrix, inputs, instruction_set),
        np.multiply(*np.split(expected, 2, axis=1)) if gated else expected,
    )


@pytest.mark.parametrize("type_name", ["Q4_K", "Q5_0"])
def test_picked_rows_and_reordered_groups_stay_in_blocks(type_name):
    width, rows = width_for(type_name), [5, 0, 5, 17]
    stored, values = random_blocks(type_name, 20, width)
    order = np.roll(np.arange(width), 32).tolist()
    moved, inputs = (
        with_inputs_reordered(stored.picked("some", rows), order),
        exact_inputs(3, width),
    )
    np.testing.assert_array_equal(moved.read(), values[rows][:, order])
    assert grouped_shape(Matrix((moved,)))
    outputs = multiply(Matrix((moved,)), inputs, _native.instruction_sets()[0])
    assert_close(outputs, inputs.astype(np.float64) @ moved.read().T)
    assert not with_inputs_reordered(stored, np.roll(order, 16).tolist()).blocks


def test_types_that_meet_inside_a_strip_fall_back_to_floats():
    stored, values = zip(random_blocks("Q4_0", 20, 64), random_blocks("Q8_0", 9, 64), strict=True)
    inputs = exact_inputs(3, 64)
    expected = inputs @ np.concatenate(values).T
    outputs = multiply(Matrix(stored), inputs, _native.instruction_sets()[0])
    np.testing.assert_allclose(outputs, expected, atol=0.01 * np.abs(expected).max())


@every_instruction_set
def test_bits_depend_on_neither_batch_nor_threads_nor_instruction_set(instruction_set):
    matrix = Matrix(tuple(random_blocks(name, 48, 512)[0] for name in TYPES))
    inputs = noise(np.random.default_rng(0), 230, 512)
    together = multiply(matrix, inputs, "portable")
    rig = rig_for(matrix, inputs, instruction_set, threads=3)
    for start, count in [(0, 230), (7, 1), (9, 2), (20, 7), (40, 13), (100, 25)]:
        apart = rig.probe(segment([0] * count, start))
        np.testing.assert_array_equal(apart, together[start : start + count])


@every_instruction_set
@pytest.mark.parametrize("types", [*zip(TYPES, TYPES, strict=True), ("Q4_K", "Q6_K")], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_streams_change_no_bit(instruction_set, types, gated):
    matrix = Matrix(tuple(random_blocks(name, 224, 512)[0] for name in types), gated=gated)
    inputs = noise(np.random.default_rng(0), 13, 512)
    assert_few_rows_match_many(rig_for(matrix, inputs, instruction_set))


@every_instruction_set
def test_an_input_that_is_not_a_number_spoils_its_own_row_only(instruction_set):
    inputs = exact_inputs(3, 96)
    inputs[1, 40], inputs[2] = np.nan, 0
    outputs = multiply(Matrix((random_blocks("Q4_0", 20, 96)[0],)), inputs, instruction_set)
    assert np.isfinite(outputs[0]).all()
    assert np.isnan(outputs[1]).all()
    assert not outputs[2].any()


@every_type
def test_a_scale_that_is_not_finite_is_refused(type_name):
    stored, _ = random_blocks(type_name, 3, 256, high_byte=0xFC)
    with pytest.raises(ModelLoadError, match=f"{stored.name} is damaged"):
        stored.read()
    with pytest.raises(ModelLoadError, match=f"{stored.name} is damaged"):
        rig_for(Matrix((stored,)), exact_inputs(1, 256), "portable")
