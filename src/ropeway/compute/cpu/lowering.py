"""Turns a `Program` into the kernels' steps, one for each op, over reusable buffers."""

from collections import defaultdict

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.weights import PackedWeights, read_floats
from ropeway.compute.program import Angles, Attention, Embed, Linear, Norm, Op, Program, Value

_Step = _native.Embed | _native.Angles | _native.Linear | _native.Attention
_NO_BUFFER = -1


def lower(program: Program, weights: PackedWeights) -> _native.Program:
    buffers, buffer_widths = _assign_buffers(program)
    steps = [_lower_op(op, buffers, weights) for op in program.ops]
    return _native.Program(weights.cpu, buffer_widths, steps)


def _values(op: Op) -> list[Value]:
    return [field for field in vars(op).values() if isinstance(field, Value)]


def _assign_buffers(program: Program) -> tuple[dict[Value, int], list[int]]:
    """A value takes over the buffer of a dead one of the same width, so that it stays in cache."""
    last_use = {value: index for index, op in enumerate(program.ops) for value in _values(op)}
    buffers = {program.ops[-1].output: _NO_BUFFER}  # The runner has its own place for logits.
    buffer_widths: list[int] = []
    free_by_width: defaultdict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(program.ops[:-1]):
        if op.output not in buffers:
            free = free_by_width[op.output.width]
            if not free:
                free.append(len(buffer_widths))
                buffer_widths.append(op.output.width)
            buffers[op.output] = free.pop()
        for value in dict.fromkeys(_values(op)):
            if last_use[value] == index:
                free_by_width[value.width].append(buffers[value])
    return buffers, buffer_widths


def _lower_op(op: Op, buffers: dict[Value, int], weights: PackedWeights) -> _Step:
    output = buffers[op.output]
    match op:
        case Embed():
            return _native.Embed(weights.matrices[op.table], output, op.by_position, op.accumulate)
        case Angles():
            return _native.Angles(op.frequencies.tolist(), op.scale, output)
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
            return _native.Attention(
                buffers[op.input],
                output,
                buffers[op.angles] if op.angles else None,
                op.head_count,
                op.kv_head_count,
                op.head_dim,
                op.scale,
            )


def _lower_norm(norm: Norm) -> _native.Norm:
    biases = read_floats(norm.bias).tolist() if norm.bias else []
    return _native.Norm(read_floats(norm.gain).tolist(), biases, norm.epsilon, norm.subtract_mean)
