"""A token's result depends on its own request alone. Every comparison here is exact."""

import numpy as np
import pytest

from ropeway.compute.batch import SAMPLE, Sampling
from tests.support.kernel_rig import VOCAB_SIZE, Rig, segment, small_transformer

TEXT = np.random.default_rng(5).integers(VOCAB_SIZE, size=600).tolist()  # More than one pass.
SAMPLING = Sampling(temperature=0.9, top_p=0.95, seed=7, top_logprob_count=5)


@pytest.fixture(scope="module")
def new_rig(instruction_set, weight_format):
    program = small_transformer()
    return lambda threads: Rig(program, instruction_set, weight_format, threads)


@pytest.fixture(scope="module")
def expected(new_rig):
    results = new_rig(1).run(piece(0, len(TEXT)))
    assert len({token_id for token_id, _, _ in results}) > VOCAB_SIZE / 2
    return results


def piece(start, end, **fields):
    return segment(TEXT[start:end], start, sampling=SAMPLING, **fields)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_chunks_of_every_size_from_1_to_30(new_rig, expected, threads):
    rig, results = new_rig(threads), []
    for size in range(1, 31):
        results += rig.run(piece(len(results), len(results) + size))
    assert results == expected[: len(results)]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_decoding_late_in_a_long_text(new_rig, expected, threads):
    """With few rows and several threads, the threads share out the blocks of keys."""
    rig = new_rig(threads)
    assert rig.run(piece(0, 508, targets=[])) == []
    for position in range(508, 518):
        assert rig.run(piece(position, position + 1)) == [expected[position]]


def test_batch_mates_change_nothing(new_rig, expected):
    rig = new_rig(2)
    for count in range(1, 31):
        mates = [segment([mate] * (1 + mate % 3), pages=[100 + mate]) for mate in range(count - 1)]
        before, after = mates[: count // 2], mates[count // 2 :]
        results = rig.run(*before, piece(count - 1, count), *after)
        assert results[sum(len(mate.targets) for mate in before)] == expected[count - 1]


def test_rows_without_a_target_are_dropped_harmlessly(new_rig, expected):
    mate = segment([1] * 7, pages=[100], targets=[])
    assert new_rig(2).run(mate, piece(0, 600, targets=[SAMPLE] * 3)) == expected[-3:]


def test_a_segment_reads_pages_that_its_own_batch_fills(new_rig, expected):
    sharer = piece(32, 40, pages=[0, 1, 100])
    assert new_rig(2).run(piece(0, 35), sharer) == expected[:35] + expected[32:40]


def test_positions_can_be_run_again(new_rig, expected):
    rig = new_rig(2)
    rig.run(segment(TEXT[:21] + [0] * 20))
    assert rig.run(piece(21, 24)) == expected[21:24]
