"""Nothing that Python passes can take the kernels outside their memory."""

import numpy as np
import pytest

from ropeway.compute.batch import SAMPLE, Sampling
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.memory import allocate
from ropeway.compute.program import Matrix
from tests.support.kernel_rig import (
    VOCAB_SIZE,
    Rig,
    end_with_probe,
    program_fed_with,
    segment,
    small_transformer,
    weight,
)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (segment([VOCAB_SIZE]), "token id"),
        (segment([-1]), "token id"),
        (segment([0], targets=[VOCAB_SIZE]), "token id"),
        (segment([0], targets=[-2]), "token id"),
        (segment([0], history=[VOCAB_SIZE]), "token id"),
        (segment([0], sampling=Sampling(suppressed_ids=[-1])), "token id"),
        (segment([0], sampling=Sampling(logit_bias=[(VOCAB_SIZE, 1.0)])), "token id"),
        (segment([0], pages=[4]), "page id"),
        (segment([0], pages=[-1]), "page id"),
        (segment([0], start=16, pages=[0]), "too few pages"),
        (segment([0], start=-1, pages=[0]), "position"),
        (segment([0], start=2**31 - 1, pages=[0]), "position"),
        (segment([0], targets=[SAMPLE] * 2), "more targets"),
        (segment([0], masks=[None] * 2), "masks"),
        (segment([0, 0], sampling=Sampling(presence_penalty=1), history=[0]), "history"),
        (segment([0], sampling=Sampling(top_logprob_count=-1)), "top logprobs"),
    ],
)
def test_a_bad_segment_is_refused_and_the_runner_lives_on(bad, message):
    rig = Rig(small_transformer(), "portable", page_count=4)
    good = segment([1, 2], sampling=Sampling(top_logprob_count=1))
    before = rig.run(good)
    with pytest.raises(ValueError, match=message):
        rig.run(good, bad)
    assert rig.run(good) == before


def test_empty_batches_give_nothing():
    rig = Rig(small_transformer(), "portable")
    assert rig.run() == rig.run(segment([])) == []


def test_a_position_past_the_table_is_refused():
    rig = Rig(end_with_probe(*program_fed_with(np.zeros((5, 3)))), "portable")
    with pytest.raises(ValueError, match="position"):
        rig.run(segment([0], start=5))


def test_a_matrix_must_fit_its_input():
    program, value = program_fed_with(np.zeros((5, 3)))
    program.linear(value, Matrix((weight(np.zeros((1, 4))),)))
    with pytest.raises(ValueError, match="does not fit"):
        Rig(program, "portable")


def test_memory_and_tensors_must_fit_their_matrix():
    cpu, shape = _native.Cpu("portable", 1), _native.MatrixShape(_native.Format.int8, 3, 5, False)
    size = shape.byte_count(cpu)
    with pytest.raises(ValueError, match="does not fit"):
        _native.Matrix(cpu, shape, allocate(size - 64))
    with pytest.raises(ValueError, match="aligned"):
        _native.Matrix(cpu, shape, allocate(size + 1)[1:])
    matrix = _native.Matrix(cpu, shape, allocate(size))
    for tensor_shape in [(5, 4), (6, 3), (4, 3)]:
        with pytest.raises(ValueError, match="the matrix"):
            matrix.pack(cpu, [np.zeros(tensor_shape, np.float32)])
