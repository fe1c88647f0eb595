"""What calibration gains for an int4 product, on inputs that it has not seen."""

import numpy as np
import pytest

from ropeway.compute.cpu import _native, calibration
from ropeway.compute.cpu.lowering import lower
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.weights import PackedWeights, matrix_shapes
from ropeway.compute.program import Matrix
from tests.support.kernel_rig import (
    end_with_probe,
    noise,
    program_fed_with,
    rows_that_fill_quads,
    segment,
    weight,
)

WIDTH, OUTPUT_WIDTH, SAMPLE_COUNT = 1100, 40, 64  # Two blocks of unequal widths, and padding.


def multiply(weights, inputs, instruction_set, threads=1, *, calibrated=True):
    """The products of the rows after the first `SAMPLE_COUNT`, which are the calibration's."""
    program, value = program_fed_with(inputs)
    end_with_probe(program, program.linear(value, Matrix((weight(weights),))))
    cpu, kv_format = _native.Cpu(instruction_set, threads), _native.Format.bfloat16
    packed = PackedWeights(cpu, matrix_shapes(program, _native.Format.int4))
    lowered = lower(program, packed)
    for matrix in packed.matrices:
        packed.pack(matrix)
    if calibrated:
        calibration.quantize(program, lowered, packed, [[0] * SAMPLE_COUNT])
    runner = _native.Runner(cpu, lowered, kv_format, allocate(64 * lowered.page_bytes(kv_format)))
    seen = {}
    runner.run([segment([0] * len(inputs))], seen.__setitem__)
    return seen[len(program.ops) - 1][SAMPLE_COUNT:, :OUTPUT_WIDTH]


def error(products, weights, inputs):
    expected = inputs[SAMPLE_COUNT:] @ weights.T
    return np.linalg.norm(products - expected) / np.linalg.norm(expected)


def test_errors_cancel_where_inputs_go_together(instruction_set):
    random = np.random.default_rng(0)
    weights = noise(random, OUTPUT_WIDTH, WIDTH)
    inputs = noise(random, 90, 8) @ noise(random, 8, WIDTH) + noise(random, 90, WIDTH) / 4
    products = multiply(weights, inputs, instruction_set, threads=3)
    plain = multiply(weights, inputs, instruction_set, calibrated=False)
    assert error(products, weights, inputs) < error(plain, weights, inputs) / 2
    np.testing.assert_array_equal(products, multiply(weights, inputs, "portable"))


def test_a_weight_that_dominates_its_row_is_not_cut_off():
    random = np.random.default_rng(0)
    weights, inputs = noise(random, OUTPUT_WIDTH, WIDTH), noise(random, 90, WIDTH)
    weights[range(OUTPUT_WIDTH), 27 * np.arange(OUTPUT_WIDTH)] = 200
    assert error(multiply(weights, inputs, _native.instruction_sets()[0]), weights, inputs) < 0.15


def test_feedback_keeps_the_sums_of_quads_from_overflowing(instruction_set):
    random = np.random.default_rng(0)
    weights = rows_that_fill_quads(random, 512)[:OUTPUT_WIDTH]
    inputs = np.concatenate([noise(random, SAMPLE_COUNT, 512), 100 * weights])
    products = multiply(weights, inputs, instruction_set)
    np.testing.assert_array_equal(products, multiply(weights, inputs, "portable"))
    assert error(products, weights, inputs) < 0.15


def test_feedback_must_fit():
    cpu, ones = _native.Cpu("portable", 1), np.ones(70, np.float32)
    with pytest.raises(ValueError, match="do not fit"):
        _native.ErrorFeedback(cpu, ones, 70, ones[:2], 1)
    feedback = _native.ErrorFeedback(cpu, ones, 70, ones[:1], 1)
    for held_as, width in [(_native.Format.int8, 70), (_native.Format.int4, 200)]:
        matrix = Matrix((weight(np.ones((1, width))),))
        packed = PackedWeights(cpu, {matrix: _native.MatrixShape(held_as, width, 1, False)})
        with pytest.raises(ValueError, match="does not fit"):
            packed.pack(matrix, feedback=feedback)
