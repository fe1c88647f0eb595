"""Turns a `Program` into the kernels' steps, one for each op, over reusable buffers."""

import numpy as np

from ropeway.compute import elementary
from ropeway.compute.buffers import assign_buffers
from ropeway.compute.cache_groups import CacheGroups, group_caches
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.weights import PackedWeights, read_floats
from ropeway.compute.program import (
    Activation,
    Angles,
    Attention,
    Convolution,
    DeltaRule,
    Embed,
    Experts,
    Given,
    Linear,
    Matrix,
    Multiply,
    Norm,
    Normalize,
    Op,
    Pool,
    Program,
    Scale,
    StateSpace,
    Value,
)

_NO_BUFFER = -1


def lower(program: Program, weights: PackedWeights) -> _native.Program:
    buffers, buffer_widths = assign_buffers(program, lambda value: value.width)
    buffers.setdefault(program.ops[-1].output, _NO_BUFFER)  # Logits have a place of their own.
    groups = group_caches(program)
    steps = [_lower_op(op, program, buffers, weights, groups) for op in program.ops]
    lowered = _native.Program(weights.cpu, buffer_widths, steps, groups.windows)
    if program.logit_cap:
        lowered.logit_cap = program.logit_cap
    return lowered


def _lower_op(
    op: Op, program: Program, buffers: dict[Value, int], weights: PackedWeights, groups: CacheGroups
) -> "_native.Step":
    output = buffers[op.output]
    match op:
        case Embed():
            return _native.Embed(
                weights.matrices[op.table],
                output,
                op.by_position,
                op.accumulate,
                op.scale,
                op.by_type,
            )
        case Angles():
            long = None if op.long_frequencies is None else op.long_frequencies.tolist()
            return _native.Angles(op.frequencies.tolist(), op.scale, output, long, op.axes)
        case Given():
            return _native.Given(output)
        case Linear():
            return _native.Linear(
                weights.matrices[op.matrix],
                buffers[op.input],
                output,
                _lower_norm(op.norm) if op.norm else None,
                _native.Activation[op.activation],
                op.accumulate,
            )
        case Attention():
            return _lower_attention(op, program, buffers, groups)
        case Normalize():
            return _native.Normalize(buffers[op.input], output, _lower_norm(op.norm), op.accumulate)
        case Multiply():
            return _native.Multiply(buffers[op.input], output, op.first_column)
        case Scale():
            return _native.Scale(output, read_floats(op.factor).item())
        case Experts():
            return _lower_experts(op, buffers, weights)
        case Convolution():
            return _lower_convolution(op, buffers)
        case DeltaRule():
            return _lower_delta_rule(op, buffers)
        case StateSpace():
            return _lower_state_space(op, buffers)
        case Pool():
            return _native.Pool(buffers[op.input], output, _native.Pooling[op.mode])


def _lower_attention(
    op: Attention, program: Program, buffers: dict[Value, int], groups: CacheGroups
) -> _native.Attention:
    biases, growth = op.distance_biases, op.query_growth
    return _native.Attention(
        buffers[op.input],
        buffers[op.output],
        buffers[op.angles] if op.angles else None,
        op.head_count,
        op.kv_head_count,
        op.head_dim,
        op.scale,
        groups.group_by_op[op.source or op],
        _lower_norm(op.query_norm) if op.query_norm else None,
        _lower_norm(op.key_norm) if op.key_norm else None,
        op.is_causal,
        read_floats(biases).ravel().tolist() if biases else [],
        biases.shape[1] // 2 if biases else 0,
        _lower_norm(op.value_norm) if op.value_norm else None,
        read_floats(op.sinks).tolist() if op.sinks else [],
        _native.QueryGrowth(growth.rate, growth.period_tokens) if growth else None,
        [each.output for each in program.ops].index(op.source.output) if op.source else None,
    )


def _lower_experts(
    op: Experts, buffers: dict[Value, int], weights: PackedWeights
) -> _native.Experts:
    def linears(matrices: tuple[Matrix, ...], activation: Activation) -> list[_native.Linear]:
        function = _native.Activation[activation]
        return [
            _native.Linear(weights.matrices[matrix], _NO_BUFFER, _NO_BUFFER, None, function, False)
            for matrix in matrices
        ]

    scales = read_floats(op.expert_scales) if op.expert_scales else np.ones(op.scores.width)
    gate = op.clamped_gate
    return _native.Experts(
        buffers[op.input],
        buffers[op.scores],
        buffers[op.output],
        linears(op.expansions, op.activation),
        linears(op.contractions, "none"),
        op.active_count,
        op.renormalize,
        op.softmax,
        read_floats(op.selection_biases).tolist() if op.selection_biases else [],
        (scales * op.scale).tolist(),
        _native.ClampedGate(gate.limit, gate.alpha) if gate else None,
        op.accumulate,
    )


def _lower_convolution(op: Convolution, buffers: dict[Value, int]) -> _native.Convolution:
    return _native.Convolution(
        buffers[op.input],
        buffers[op.output],
        op.taps.shape[-1],
        read_floats(op.taps).T.ravel().tolist(),
        read_floats(op.bias).tolist() if op.bias else [0.0] * op.input.width,
        _native.Activation[op.activation],
    )


def _lower_delta_rule(op: DeltaRule, buffers: dict[Value, int]) -> _native.DeltaRule:
    return _native.DeltaRule(
        buffers[op.input],
        buffers[op.controls],
        buffers[op.output],
        op.key_head_count,
        op.key_dim,
        op.output.width // op.step_biases.shape[0],
        elementary.exp(read_floats(op.log_decay_rates)).tolist(),
        read_floats(op.step_biases).tolist(),
    )


def _lower_state_space(op: StateSpace, buffers: dict[Value, int]) -> _native.StateSpace:
    return _native.StateSpace(
        buffers[op.input],
        buffers[op.steps],
        buffers[op.output],
        (op.input.width - op.output.width) // 2,
        elementary.exp(read_floats(op.log_decay_rates)).tolist(),
        read_floats(op.step_biases).tolist(),
        read_floats(op.skip_gains).tolist(),
    )


def _lower_norm(norm: Norm) -> _native.Norm:
    biases = read_floats(norm.bias).tolist() if norm.bias else []
    return _native.Norm(read_floats(norm.gain).tolist(), biases, norm.epsilon, norm.subtract_mean)
