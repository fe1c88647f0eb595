"""From chosen logits to tokens and logprobs."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest

from ropeway.compute.batch import NO_TOKEN, SAMPLE, Sampling
from ropeway.compute.program import Matrix, Program
from tests.support.kernel_rig import Rig, noise, segment, weight
from tests.support.slow_kernels import log_softmax

VOCAB_SIZE = 101
SHARES = {70: 0.4, 3: 0.25, 100: 0.2, 33: 0.1, 0: 0.05}
SHARE_LOGITS = {token_id: math.log(share) for token_id, share in SHARES.items()}
DRAW_COUNT = 4000


def rig_with_logits(instruction_set, logits):
    """`logits` is an array, or a dict of those that are not far too low to be drawn."""
    if isinstance(logits, dict):
        logits = [logits.get(token_id, -1000) for token_id in range(VOCAB_SIZE)]
    program, zeros = Program(DRAW_COUNT), weight(np.zeros((len(logits), 1)))
    program.linear(program.embed(zeros), Matrix((zeros,), (weight(logits),)))
    return Rig(program, instruction_set)


@pytest.fixture
def rig_with(instruction_set):
    return functools.partial(rig_with_logits, instruction_set)


def draws(rig, count=DRAW_COUNT, masks=(), **settings):
    results = rig.run(segment([0] * count, sampling=Sampling(**settings), masks=masks))
    return [token_id for token_id, _, _ in results]


def mask_of(*token_ids):
    allowed = np.isin(np.arange(128), token_ids)
    return np.packbits(allowed, bitorder="little").view(np.int32)


@pytest.mark.parametrize("tied", [(0, 100), (17, 18), (15, 16, 64), (35, 66), (100,)])
def test_the_lowest_id_wins_a_tie(rig_with, tied):
    rig = rig_with(dict.fromkeys(tied, -5))  # Below zero, so that padding would beat them.
    assert draws(rig, 1) == [tied[0]]
    assert set(draws(rig, 50, temperature=1, top_k=1)) == {tied[0]}


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_draws_follow_the_distribution(rig_with, temperature):
    drawn = np.array(draws(rig_with(SHARE_LOGITS), temperature=temperature, seed=11))
    expected = DRAW_COUNT * np.exp(log_softmax(np.log(list(SHARES.values())) / temperature))
    counts = np.array([(drawn == token_id).sum() for token_id in SHARES])
    assert counts.sum() == DRAW_COUNT
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # Chi-square, p = 0.001.


def test_seeds_and_choices_draw_independently(rig_with):
    rig = rig_with(np.zeros(VOCAB_SIZE))
    first = np.array(draws(rig, temperature=1))
    assert draws(rig, temperature=1) == first.tolist()
    for other in ({"seed": 1}, {"choice": 1}, {"seed": 2**63}):
        assert np.mean(first == draws(rig, temperature=1, **other)) < 2 / VOCAB_SIZE
    assert np.mean(first[1:] == first[:-1]) < 2 / VOCAB_SIZE


@pytest.mark.parametrize(
    ("settings", "kept_count"),
    [
        ({"top_k": 2}, 2),
        ({"top_k": 10**12}, 5),
        ({"top_p": 0.39}, 1),
        ({"top_p": 0.41}, 2),
        ({"top_p": 0.9}, 4),
        ({"min_p": 0.55}, 2),
        ({"min_p": 0.2}, 4),
        ({"top_k": 2, "top_p": 0.6}, 1),  # Top-p is a share of what top-k leaves,
        ({"top_p": 0.6, "min_p": 0.55}, 2),  # but not of what min-p leaves.
        ({"temperature": 0.5, "top_p": 0.5}, 1),
        ({"temperature": 1e-40}, 1),
        ({"temperature": 1e-320}, 1),
        ({"temperature": 1e300, "top_k": 3}, 3),
        ({"top_p": 1e-12}, 1),
        ({"min_p": 1.0}, 1),
        ({"seed": 2**64 - 1}, 5),
    ],
    ids=str,
)
def test_filters_keep_the_likeliest(rig_with, settings, kept_count):
    drawn = draws(rig_with(SHARE_LOGITS), 400, **{"temperature": 1} | settings)
    assert set(drawn) == set(list(SHARES)[:kept_count])


@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 0.8},
        {"frequency_penalty": 0.3},
        {"repetition_penalty": 1.2, "presence_penalty": -0.3, "frequency_penalty": 0.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("offset", [-4, 4])
def test_penalties(rig_with, penalties, offset):
    logits = noise(np.random.default_rng(6), VOCAB_SIZE) + offset
    history = np.argsort(-logits)[[0, 0, 2, 1, 0, 3, 1, 1, 2, 4, 5, 0, 6, 7, 2, 8]].tolist()
    sampling = Sampling(prompt_length=3, **penalties)
    results = rig_with(logits).run(segment(history, sampling=sampling, history=history))
    for length, (token_id, _, _) in enumerate(results, start=1):
        factors = sampling.repetition_penalty ** -np.sign(logits)
        edited = np.where(np.isin(range(VOCAB_SIZE), history[:length]), logits * factors, logits)
        counts = np.bincount(np.array(history[3:length], int), minlength=VOCAB_SIZE)
        edited -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
        assert token_id == edited.argmax()


def test_bias_changes_the_token_but_not_its_logprob(rig_with):
    sampling = Sampling(logit_bias=[(33, 1.0), (70, -0.5), (3, -0.1)], top_logprob_count=1)
    [(token_id, logprob, top)] = rig_with(SHARE_LOGITS).run(segment([0], sampling=sampling))
    assert (token_id, logprob) == (33, pytest.approx(math.log(0.1)))
    assert top == [(70, pytest.approx(math.log(0.4)))]


def test_suppression_ends_at_its_position(rig_with):
    drawn = draws(rig_with(SHARE_LOGITS), 4, suppressed_ids=[70, 3], suppressed_until=3)
    assert drawn == [100, 100, 70, 70]


def test_each_target_has_its_own_mask(rig_with):
    masks = [mask_of(33, 100), None, mask_of(31), mask_of(0, 70)[:1], mask_of(), mask_of(101)]
    assert draws(rig_with(SHARE_LOGITS), 6, masks) == [100, 70, 31, 0, NO_TOKEN, NO_TOKEN]


def test_ruling_out_a_token_changes_no_other_draw(rig_with):
    rig = rig_with(SHARE_LOGITS)
    free = draws(rig, 300, temperature=1)
    masked = draws(rig, 300, [mask_of(3, 100, 33, 0)] * 300, temperature=1)
    assert {before for before, after in zip(free, masked, strict=True) if before != after} == {70}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("target", [SAMPLE, 3])
def test_logits_that_are_not_finite_give_no_token(rig_with, bad, target):
    sampling = Sampling(temperature=1, top_logprob_count=2)
    rig = rig_with(SHARE_LOGITS | {99: bad})
    [(token_id, _, top)] = rig.run(segment([0], sampling=sampling, targets=[target]))
    assert (token_id, top) == (NO_TOKEN, [])


@pytest.mark.parametrize("top_count", [0, 1, 20, 5000])
def test_logprobs(rig_with, top_count):
    logits = noise(np.random.default_rng(7), 1003, deviation=10).round(1)  # Some are tied.
    rig, expected = rig_with(logits), log_softmax(logits)
    sampling = Sampling(temperature=3, top_k=5, top_logprob_count=top_count)
    results = rig.run(segment([0] * 3, sampling=sampling, targets=[1002, 0, SAMPLE]))
    likeliest = np.argsort(-logits, kind="stable")[:top_count].tolist()
    assert [token_id for token_id, _, _ in results[:2]] == [1002, 0]
    for token_id, logprob, top in results:
        assert logprob == pytest.approx(expected[token_id], abs=1e-5)
        assert [top_id for top_id, _ in top] == likeliest
        np.testing.assert_allclose([value for _, value in top], expected[likeliest], atol=1e-5)
    [(_, unasked, _)] = rig.run(segment([0], sampling=replace(sampling, top_logprob_count=None)))
    assert math.isnan(unasked)
