"""Mixtures of experts, against their definition."""

from dataclasses import replace

import numpy as np
import pytest

from ropeway.compute.program import ClampedGate, Experts, Matrix, Value
from tests.support.kernel_rig import (
    Rig,
    assert_few_rows_match_many,
    end_with_probe,
    noise,
    program_fed_with,
    segment,
    weight,
)

COUNT, ACTIVE_COUNT, INNER_WIDTH = 7, 3, 75
RANDOM = np.random.default_rng(1)
VARIANTS = {
    "softmax": {},
    "renormalized": {"renormalize": True},
    "sigmoid": {
        "softmax": False,
        "renormalize": True,
        "selection_biases": weight(noise(RANDOM, COUNT, deviation=0.3)),
        "scale": 2.5,
    },
    "scaled": {"expert_scales": weight(noise(RANDOM, COUNT)), "accumulate": False},
    "clamped": {"clamped_gate": ClampedGate(limit=0.9, alpha=1.702)},
}


def mixture(rows, inner_width=INNER_WIDTH, **options):
    """A program that ends in a probe of its experts, and their op."""
    random, width = np.random.default_rng(2), rows.shape[1]

    def matrix(inputs, outputs, gated=False):
        weights = weight(noise(random, outputs, inputs, deviation=inputs**-0.5))
        return Matrix((weights,), (weight(noise(random, outputs, deviation=0.3)),), gated)

    program, value = program_fed_with(rows)
    router = replace(matrix(width, COUNT), quantizable=False)
    activation = "none" if options.get("softmax", True) else "sigmoid"
    scores = program.linear(value, router, activation=activation)
    # This leaves ones in the buffer that the experts add to, or overwrite.
    ones = Matrix((weight(np.zeros((width, width))),), (weight(np.ones(width)),))
    output = program.linear(value, ones)
    op = Experts(
        output if options.get("accumulate", True) else Value(width),
        value,
        scores,
        tuple(matrix(width, 2 * inner_width, gated=True) for _ in range(COUNT)),
        tuple(matrix(inner_width, width) for _ in range(COUNT)),
        "silu",
        ACTIVE_COUNT,
        **{"renormalize": False} | options,
    )
    return end_with_probe(program, program.record(op)), router, op


def by_definition(row, router, op):
    def apply(matrix, values):
        return matrix.weights[0].read() @ values.astype(np.float64) + matrix.biases[0].read()

    odds = np.exp(apply(router, row))
    weights = odds / odds.sum() if op.softmax else odds / (1 + odds)
    ranks = weights + (op.selection_biases.read() if op.selection_biases else 0)
    chosen = np.argsort(-ranks)[:ACTIVE_COUNT]
    if op.renormalize:
        weights /= weights[chosen].sum()
    weights *= op.scale * (op.expert_scales.read() if op.expert_scales else 1)
    total = float(op.accumulate)
    for expert in chosen:
        gate, up = np.split(apply(op.expansions[expert], row), 2)
        alpha = 1
        if clamp := op.clamped_gate:
            gate, alpha = np.minimum(gate, clamp.limit), clamp.alpha
            up = np.clip(up, -clamp.limit, clamp.limit) + 1
        inner = gate / (1 + np.exp(-alpha * gate)) * up
        total += weights[expert] * apply(op.contractions[expert], inner)
    return total


@pytest.mark.parametrize("variant", VARIANTS)
def test_routing_and_gates(instruction_set, variant):
    rows = noise(np.random.default_rng(3), 31, 70)
    program, router, op = mixture(rows, **VARIANTS[variant])
    actual = Rig(program, instruction_set, threads=2).probe(segment([0] * len(rows)))
    expected = [by_definition(row, router, op) for row in rows]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)


def test_a_row_has_the_same_bits_alone_and_among_others(instruction_set, weight_format):
    # Wide enough for a task to take several panels, and for the last task to have fewer.
    rows = noise(np.random.default_rng(3), 40, 810)
    program, _, _ = mixture(rows, **VARIANTS["scaled"])
    whole = segment([0] * len(rows))
    together = Rig(program, instruction_set, weight_format).probe(whole)
    rig = Rig(program, instruction_set, weight_format, threads=5)
    np.testing.assert_array_equal(rig.probe(whole), together)
    for start, end in [(0, 1), (1, 3), (3, 9)]:
        part = rig.probe(segment([0] * (end - start), start))
        np.testing.assert_array_equal(part, together[start:end])


@pytest.mark.parametrize(("threads", "variant"), [(1, "clamped"), (3, "scaled"), (7, "scaled")])
def test_streams_change_no_bit(instruction_set, weight_format, threads, variant):
    program, _, _ = mixture(noise(np.random.default_rng(3), 13, 70), 900, **VARIANTS[variant])
    assert_few_rows_match_many(Rig(program, instruction_set, weight_format, threads))


def test_a_row_that_is_not_finite_spoils_only_itself(instruction_set):
    rows = noise(np.random.default_rng(3), 5, 70)
    whole = segment([0] * len(rows))
    expected = Rig(mixture(rows)[0], instruction_set).probe(whole)
    rows[2] = expected[2] = np.nan
    np.testing.assert_array_equal(Rig(mixture(rows)[0], instruction_set).probe(whole), expected)
