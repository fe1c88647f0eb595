"""Builds small programs from arrays and runs them on the kernels. It needs only numpy."""

import itertools

import numpy as np

from ropeway.compute.batch import SAMPLE, Sampling, Segment
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.lowering import lower
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.cpu.weights import PackedWeights, matrix_shapes
from ropeway.compute.program import Matrix, Norm, Program, Weight

GREEDY = Sampling()
VOCAB_SIZE = 75

_names = itertools.count()


def rows_that_fill_quads(random, width):
    """53 rows with one loud channel in each quarter, which rotate to large values of one sign."""
    rows = noise(random, 53, width) * np.geomspace(0.01, 1, 53, dtype=np.float32)[:, None]
    for index, row in enumerate(rows):
        row[index :: width // 4] = 30 * (-1) ** index
    return rows


def weight(array):
    array = np.asarray(array, np.float32)
    return Weight(f"weight{next(_names)}", array.shape, lambda: array)


def noise(random, *shape, deviation=1.0):
    return (random.standard_normal(shape) * deviation).astype(np.float32)


def program_fed_with(rows):
    """A program whose first value is exactly `rows[position]`, in any weight format."""
    program = Program(len(rows))
    return program, program.embed(weight(np.zeros((1, rows.shape[1]))), weight(rows))


def end_with_probe(program, value):
    """Make `value` the input of the last op, where `Rig.probe` can see it."""
    program.linear(value, Matrix((weight(np.zeros((1, value.width))),)))
    return program


def described_nodes(*thread_counts):
    """With no processors, so that no thread is really bound."""
    return [_native.Node(index, [], count) for index, count in enumerate(thread_counts)]


def assert_few_rows_match_many(rig):
    """For a program fed with 13 rows, of which up to 4 read a wide matrix in streams."""
    together = rig.probe(segment([0] * 13))
    for start, count in [(0, 1), (1, 2), (3, 3), (6, 4)]:
        apart = rig.probe(segment([0] * count, start))
        np.testing.assert_array_equal(apart, together[start : start + count])


def small_transformer(width=70, mlp_width=100, head_count=6, kv_head_count=2, head_dim=22):
    """Two layers with every kind of op, in sizes that fill no vector or tile."""
    random = np.random.default_rng(0)

    def matrix(inputs, outputs, gated=False):
        weights = weight(noise(random, outputs, inputs, deviation=inputs**-0.5))
        return Matrix((weights,), (weight(noise(random, outputs, deviation=0.1)),), gated)

    def norm(subtract_mean=False):
        gain = weight(1 + noise(random, width, deviation=0.1))
        return Norm(gain, 1e-5, subtract_mean=subtract_mean)

    program = Program(1024)
    hidden = program.embed(weight(noise(random, VOCAB_SIZE, width)))
    angles = program.angles(np.geomspace(1, 1e-3, head_dim // 2, dtype=np.float32), 1.0)
    for gated in (True, False):
        qkv = matrix(width, (head_count + 2 * kv_head_count) * head_dim)
        attended = program.attention(
            program.linear(hidden, qkv, norm=norm()),
            head_count=head_count,
            kv_head_count=kv_head_count,
            scale=head_dim**-0.5,
            angles=angles,
        )
        program.linear(attended, matrix(attended.width, width), add_to=hidden)
        expanded = program.linear(
            hidden,
            matrix(width, mlp_width * (1 + gated), gated),
            norm=norm(subtract_mean=not gated),
            activation="silu" if gated else "gelu",
        )
        program.linear(expanded, matrix(mlp_width, width), add_to=hidden)
    program.linear(hidden, matrix(width, VOCAB_SIZE), norm=norm())
    return program


def segment(token_ids, start=0, pages=None, sampling=GREEDY, **fields):
    """By default it samples after every token, and takes pages from 0 up."""
    if pages is None:
        pages = range(-(-(start + len(token_ids)) // _native.PAGE_TOKENS))
    targets = fields.pop("targets", [SAMPLE] * len(token_ids))
    return Segment(list(token_ids), start, list(pages), targets, sampling, **fields)


class Rig:
    """Its pages start full of NaN, as an earlier owner might have left them."""

    def __init__(
        self,
        program,
        instruction_set,
        weight_format="float32",
        threads=1,
        page_count=256,
        kv=None,
        nodes=(),
    ):
        self.cpu = cpu = _native.Cpu(instruction_set, threads, nodes)
        weights = PackedWeights(cpu, matrix_shapes(program, _native.Format[weight_format]))
        for matrix in weights.matrices:
            weights.pack(matrix)
        lowered = lower(program, weights)
        kv_format = _native.Format[kv or ("float32" if weight_format == "float32" else "bfloat16")]
        self.kv_memory = kv_memory = allocate(page_count * lowered.page_bytes(kv_format))
        kv_memory.fill(0xFF)
        self._runner = _native.Runner(cpu, lowered, kv_format, kv_memory)
        self._program = program

    def run(self, *segments):
        """(token id, logprob, top logprobs) for each target."""
        return list(zip(*self._runner.run(list(segments)), strict=True))

    def probe(self, *segments):
        """The input of the program's last op, a row for each target."""
        seen = {}
        self._runner.run(list(segments), seen.__setitem__)
        return seen[len(self._program.ops) - 1][:, : self._program.ops[-1].input.width]
