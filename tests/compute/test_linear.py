"""Products, their epilogues, norms and embeddings, against the slow reference."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ropeway.compute.program import Matrix, Norm, Program
from tests.support import slow_kernels
from tests.support.kernel_rig import (
    Rig,
    assert_few_rows_match_many,
    described_nodes,
    end_with_probe,
    noise,
    program_fed_with,
    rows_that_fill_quads,
    segment,
    weight,
)

# The deviation of a product's error, as a share of the product's own deviation.
RELATIVE_ERROR = {
    "float32": 2**-24 * 16,  # A rounding for each of up to 256 terms.
    "bfloat16": 2**-8 / 3**0.5 * 2**0.5,  # Both sides are rounded to 8 bits.
    "int8": 4 / 127 / 12**0.5 * 2**0.5,  # On both sides, 127 steps span up to 4 deviations.
    # The best 16 levels give 0.097 for a normal distribution. A row that ends in a block of mostly
    # padding is further from normal.
    "int4": 0.12,
}
RELATIVE_ERROR["int16"] = RELATIVE_ERROR["bfloat16"]  # It is that, except on x86.
STEEPEST_SLOPE = 1.13  # of any activation


@pytest.fixture
def random():
    return np.random.default_rng(1)


def assert_within_noise(actual, expected, deviations):
    errors = (actual - expected) / deviations
    assert np.sqrt(np.mean(errors**2)) <= 1
    assert np.abs(errors).max() <= 6


def product(rows, weights, weight_format):
    """The exact result, and the deviation that the format allows it."""
    rows, weights = rows.astype(np.float64), weights.astype(np.float64)
    sizes = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(weights, axis=1))
    return rows @ weights.T, sizes / rows.shape[1] ** 0.5 * RELATIVE_ERROR[weight_format]


def run_linear(rows, matrix, instruction_set, weight_format, residual=False, **options):
    program, value = program_fed_with(rows)
    output = program.linear(value, matrix, add_to=value if residual else None, **options)
    rig = Rig(end_with_probe(program, output), instruction_set, weight_format, threads=2)
    return rig.probe(segment([0] * len(rows)))


@pytest.mark.parametrize(
    ("row_count", "inputs", "outputs"), [(1, 64, 640), (7, 33, 129), (29, 130, 65), (100, 255, 7)]
)
def test_product(instruction_set, weight_format, random, row_count, inputs, outputs):
    # Rows of very different sizes must each keep their own precision.
    rows = noise(random, row_count, inputs, deviation=np.geomspace(1e-4, 1e4, row_count)[:, None])
    weights = noise(random, outputs, inputs, deviation=np.geomspace(1e-3, 10, outputs)[:, None])
    actual = run_linear(rows, Matrix((weight(weights),)), instruction_set, weight_format)
    assert_within_noise(actual, *product(rows, weights, weight_format))


@pytest.mark.parametrize(("thread_counts", "gated"), [((1,), True), ((3,), False), ((2, 1), False)])
def test_streams_change_no_bit(instruction_set, weight_format, random, thread_counts, gated):
    program, value = program_fed_with(noise(random, 13, 130))
    wide = program.linear(value, Matrix((weight(noise(random, 1400, 130)),)))
    weights, biases = noise(random, 1400 * (1 + gated), 130), noise(random, 1400 * (1 + gated))
    matrix = Matrix((weight(weights),), (weight(biases),), gated)
    # Adding shows a panel that is done twice.
    end_with_probe(program, program.linear(value, matrix, activation="silu", add_to=wide))
    nodes = described_nodes(*thread_counts) if len(thread_counts) > 1 else []
    rig = Rig(program, instruction_set, weight_format, sum(thread_counts), nodes=nodes)
    assert_few_rows_match_many(rig)


@pytest.mark.parametrize("activation", slow_kernels.ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_bias_activation_gate_and_residual(
    instruction_set, weight_format, random, activation, gated
):
    rows = noise(random, 13, 70)
    parts = [noise(random, size, 70, deviation=0.2) for size in ([70, 70] if gated else [3, 67])]
    biases = [noise(random, len(part)) for part in parts]
    matrix = Matrix(tuple(map(weight, parts)), tuple(map(weight, biases)), gated)
    actual = run_linear(
        rows, matrix, instruction_set, weight_format, residual=True, activation=activation
    )

    sums, deviations = product(rows, np.concatenate(parts), weight_format)
    sums += np.concatenate(biases)
    expected = slow_kernels.ACTIVATIONS[activation](sums[:, :70])
    allowed = STEEPEST_SLOPE * deviations[:, :70]
    if gated:
        allowed = np.hypot(allowed * sums[:, 70:], (abs(expected) + allowed) * deviations[:, 70:])
        expected = expected * sums[:, 70:]
    assert_within_noise(actual, rows + expected, allowed + 2**-23 * abs(rows))


@pytest.mark.parametrize("activation", slow_kernels.ACTIVATIONS)
def test_activations_over_their_whole_range(instruction_set, activation):
    sizes = np.geomspace(1e-6, 1e6, 200, dtype=np.float32)
    rows = np.stack([sizes, -sizes, np.linspace(-8, 8, 200, dtype=np.float32)])
    identity = Matrix((weight(np.eye(200)),))
    actual = run_linear(rows, identity, instruction_set, "float32", activation=activation)
    expected = slow_kernels.ACTIVATIONS[activation](rows.astype(np.float64))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("subtract_mean", [False, True])
def test_norm_before_a_product(instruction_set, weight_format, random, subtract_mean):
    rows = noise(random, 9, 77) + 2
    rows[0] *= 1e-3  # Small enough for epsilon to matter.
    gain, bias, weights = noise(random, 77), noise(random, 77), noise(random, 50, 77)
    norm = Norm(weight(gain), 1e-5, weight(bias) if subtract_mean else None, subtract_mean)
    actual = run_linear(rows, Matrix((weight(weights),)), instruction_set, weight_format, norm=norm)
    normal = slow_kernels.normalize(rows, gain, 1e-5, bias * subtract_mean, subtract_mean)
    assert_within_noise(actual, *product(normal, weights, weight_format))


def test_zeros_stay_zeros(instruction_set, weight_format, random):
    rows, weights = noise(random, 3, 40), noise(random, 5, 40)
    rows[1] = weights[2] = 0
    actual = run_linear(rows, Matrix((weight(weights),)), instruction_set, weight_format)
    np.testing.assert_allclose([*actual[1], *actual[:, 2]], 0, atol=1e-25)


def test_embedding_adds_the_rows_of_token_and_position(instruction_set, weight_format, random):
    table, positions = noise(random, 131, 70), noise(random, 140, 70)
    program = Program(140)
    program.linear(program.embed(weight(table), weight(positions)), Matrix((weight(table),)))
    token_ids = random.permutation(131)
    actual = Rig(program, instruction_set, weight_format).probe(segment(token_ids.tolist(), 9))
    held_as = "int8" if weight_format == "int4" else weight_format
    assert_within_noise(actual, table[token_ids] + positions[9:], RELATIVE_ERROR[held_as])


def test_the_largest_sums_do_not_overflow(instruction_set, weight_format, random):
    """Integer sums are largest where a row meets itself, and pair sums where it is flat."""
    rows = np.concatenate([noise(random, 3, 8192), np.ones((1, 8192)), np.eye(1, 8192)])
    rows = rows.astype(np.float32)
    actual = run_linear(rows, Matrix((weight(rows),)), instruction_set, weight_format)
    np.testing.assert_allclose(actual.diagonal()[:4], (rows**2).sum(axis=1)[:4], rtol=0.02)
    np.testing.assert_allclose(actual[4, 4], 1, rtol=0.02)


@pytest.mark.parametrize("held_as", ["int8", "int4"])
def test_sums_of_quads_do_not_overflow(instruction_set, random, held_as):
    rows = rows_that_fill_quads(random, 512)
    matrix = Matrix((weight(rows),))
    actual = run_linear(rows, matrix, instruction_set, held_as)
    np.testing.assert_array_equal(actual, run_linear(rows, matrix, "portable", held_as))
    np.testing.assert_allclose(actual.diagonal(), (rows**2).sum(axis=1), rtol=0.03)


def test_int16_errs_less_than_bfloat16_even_beside_an_outlier(instruction_set, random):
    if not instruction_set.startswith("avx"):
        pytest.skip("Bfloat16 stands in for it.")
    rows, weights = noise(random, 25, 1536), noise(random, 70, 1536)
    rows[:, 7] *= 30
    actual = run_linear(rows, Matrix((weight(weights),)), instruction_set, "int16")
    expected, deviations = product(rows, weights, "bfloat16")
    assert_within_noise(actual, expected, deviations / 4)


def test_bfloat16_weights_near_their_rows_largest_are_held_exactly(instruction_set, random):
    sizes = 2 ** random.uniform(-5, 0, (90, 64)) * np.geomspace(1e-6, 1e6, 90)[:, None]
    table = (sizes * random.choice([-1, 1], sizes.shape)).astype(bfloat16).astype(np.float32)
    program = Program(90)
    program.linear(program.embed(weight(table)), Matrix((weight(table),)))
    actual = Rig(program, instruction_set, "bfloat16").probe(segment(range(90)))
    np.testing.assert_array_equal(actual, table)
