"""From logits to tokens and logprobs, without leaving the device.

Sampling is the same race as on the CPU, with the same noise. Top-k and top-p search the bits of a
logit for their threshold, and so keep every token that ties with the last.
"""

import torch
import triton
import triton.language as tl

from ropeway.compute.cuda.kernels.launch import launch
from ropeway.compute.cuda.kernels.records import (
    EDIT_COUNT,
    EDITS,
    KEY_HIGH,
    KEY_LOW,
    MASK,
    MIN_WEIGHT,
    NO_TOKEN,
    OUTCOME_WORDS,
    SAMPLE,
    SHARPNESS,
    TARGET,
    TARGET_WORDS,
    TOP_COUNT,
    TOP_K,
    TOP_P,
)

_BLOCK_TOKENS = 8192
_INFINITY = tl.constexpr(float("inf"))


def decide(
    words: torch.Tensor, targets: torch.Tensor, logits: torch.Tensor, outcomes: torch.Tensor
) -> None:
    """Sample tokens. Logprobs are of the first plane of `logits`, so edits go to the second."""
    vocab_size = logits.shape[2]
    sizes = {"VOCAB": vocab_size, "BLOCK": min(_BLOCK_TOKENS, triton.next_power_of_2(vocab_size))}
    arguments = targets, logits[0], logits[1]
    blocks = triton.cdiv(vocab_size, sizes["BLOCK"])
    launch(_edit, (len(targets), blocks), words, *arguments, **sizes, num_warps=8)
    launch(_decide, (len(targets),), *arguments, outcomes, **sizes, num_warps=16)


@triton.jit
def _edit(
    words: tl.tensor,
    targets: tl.tensor,
    logits: tl.tensor,
    edited: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply edits, which are runs of token ids, biases, repetition penalties and deductions."""
    target, first_id = targets + tl.program_id(0) * TARGET_WORDS, tl.program_id(1) * BLOCK
    mask, count = tl.load(target + MASK), tl.load(target + EDIT_COUNT)
    if (mask < 0) & (count == 0):
        return
    logits += tl.program_id(0) * VOCAB
    edited += tl.program_id(0) * VOCAB
    ids = first_id + tl.arange(0, BLOCK)
    values = tl.load(logits + ids, ids < VOCAB)
    tl.store(edited + ids, _masked(values, words, mask, ids, ids < VOCAB), ids < VOCAB)
    tl.debug_barrier()  # Other threads now write some of the same places.
    for start in range(0, count, 256):
        index = start + tl.arange(0, 256)
        edit = words + tl.load(target + EDITS) + index
        token_id = tl.load(edit, index < count, -1)
        is_ours = (token_id >= first_id) & (token_id < first_id + BLOCK)
        logit = tl.load(logits + token_id, is_ours, 0.0) + _as_float(tl.load(edit + count, is_ours))
        penalty = _as_float(tl.load(edit + 2 * count, is_ours, 0x3F800000))
        logit = tl.where(logit > 0, logit / penalty, logit * penalty)
        logit -= _as_float(tl.load(edit + 3 * count, is_ours, 0))
        tl.store(edited + token_id, _masked(logit, words, mask, token_id, is_ours), is_ours)


@triton.jit
def _masked(
    logits: tl.tensor, words: tl.tensor, mask: tl.tensor, ids: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if mask >= 0:
        allowed = tl.load(words + mask + ids // 32, inside, 0)
        logits = tl.where((allowed >> (ids & 31)) & 1 != 0, logits, -_INFINITY)
    return logits


@triton.jit
def _decide(
    targets: tl.tensor,
    logits: tl.tensor,
    edited: tl.tensor,
    outcomes: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write an outcome: a token id and its logprob, then the same for each of the likeliest."""
    target = targets + tl.program_id(0) * TARGET_WORDS
    outcome = outcomes + tl.program_id(0) * OUTCOME_WORDS
    logits += tl.program_id(0) * VOCAB
    token_id, top_count = tl.load(target + TARGET), tl.load(target + TOP_COUNT)
    if token_id == NO_TOKEN:  # Padding.
        return
    peak, likeliest = _best_after(logits, _INFINITY, -1, VOCAB, BLOCK)
    if tl.abs(peak) == _INFINITY:
        tl.store(outcome, NO_TOKEN)
        return
    if token_id == SAMPLE:
        source, source_peak, token_id = logits, peak, likeliest
        if (tl.load(target + MASK) >= 0) | (tl.load(target + EDIT_COUNT) > 0):
            source = edited + tl.program_id(0) * VOCAB
            source_peak, token_id = _best_after(source, _INFINITY, -1, VOCAB, BLOCK)
        if tl.abs(source_peak) == _INFINITY:
            token_id = tl.full((), NO_TOKEN, tl.int32)
        elif tl.load(target + SHARPNESS) != 0:
            token_id = _race(target, source, source_peak, token_id, VOCAB, BLOCK)
    tl.store(outcome, token_id)
    if (token_id != NO_TOKEN) & (top_count >= 0):
        log_sum = tl.log(_weight_from(logits, -_INFINITY, peak, 1.0, VOCAB, BLOCK))
        logprob = tl.load(logits + token_id) - peak - log_sum
        tl.store(outcome + 1, logprob.to(tl.int32, bitcast=True))
        logit = peak
        for rank in range(1, top_count + 1):
            tl.store(outcome + 2 * rank, likeliest)
            tl.store(outcome + 2 * rank + 1, (logit - peak - log_sum).to(tl.int32, bitcast=True))
            logit, likeliest = _best_after(logits, logit, likeliest, VOCAB, BLOCK)


@triton.jit
def _best_after(
    logits: tl.tensor, last: tl.tensor, last_id: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next logit and its id, from the highest down and then by id. NaN counts as infinity."""
    bests = tl.full((BLOCK,), -_INFINITY, tl.float32)
    best_ids = tl.arange(0, BLOCK)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < VOCAB, -_INFINITY)
        values = tl.where(values == values, values, _INFINITY)
        is_better = ((values < last) | ((values == last) & (ids > last_id))) & (values > bests)
        bests, best_ids = tl.where(is_better, values, bests), tl.where(is_better, ids, best_ids)
    best = tl.max(bests)
    return best, tl.min(tl.where(bests == best, best_ids, VOCAB))


@triton.jit
def _weight_from(
    logits: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weight of the tokens at or above `floor`. With no sharpness, that is their count."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < VOCAB, -_INFINITY)
        is_counted = (values >= floor) & (values > -_INFINITY)
        sums += tl.where(
            is_counted, tl.exp(tl.where(is_counted, values - peak, 0.0) * sharpness), 0.0
        )
    return tl.sum(sums)


@triton.jit
def _floor_for(
    logits: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest logit at or above which tokens weigh `wanted`, or else minus infinity."""
    low, high = _ordered(tl.full((), -_INFINITY, tl.float32)), _ordered(peak)
    while low < high:
        middle = low + (high - low + 1) // 2
        is_enough = (
            _weight_from(logits, _unordered(middle), peak, sharpness, VOCAB, BLOCK) >= wanted
        )
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
    return _unordered(low)


@triton.jit
def _race(
    target: tl.tensor,
    logits: tl.tensor,
    peak: tl.tensor,
    likeliest: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Draw a token by an exponential race, after top-k, top-p of what is left, and min-p."""
    sharpness, top_p = _as_float(tl.load(target + SHARPNESS)), _as_float(tl.load(target + TOP_P))
    top_k, min_weight = tl.load(target + TOP_K), _as_float(tl.load(target + MIN_WEIGHT))
    floor = tl.full((), -_INFINITY, tl.float32)
    if top_k > 0:
        floor = _floor_for(logits, top_k.to(tl.float32), peak, 0.0, VOCAB, BLOCK)
    if top_p < 1:
        wanted = top_p * _weight_from(logits, floor, peak, sharpness, VOCAB, BLOCK)
        floor = tl.maximum(floor, _floor_for(logits, wanted, peak, sharpness, VOCAB, BLOCK))
    key = tl.load(target + KEY_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64) << 32
    key |= tl.load(target + KEY_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    soonest = tl.full((BLOCK,), _INFINITY, tl.float32)
    winners = tl.zeros((BLOCK,), tl.int32) + likeliest
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < VOCAB, -_INFINITY)
        weights = tl.exp((values - peak) * sharpness)
        chances = _uniform(key, ids)
        # Near 0, where the races of unlikely tokens are won, the series keeps more digits.
        waits = tl.where(chances < 0.001, chances * (1 + chances / 2), -tl.log(1 - chances))
        times = waits / tl.maximum(weights, min_weight)
        is_sooner = (values >= floor) & (weights >= min_weight) & (times < soonest)
        soonest, winners = tl.where(is_sooner, times, soonest), tl.where(is_sooner, ids, winners)
    return tl.min(tl.where(soonest == tl.min(soonest), winners, VOCAB))


@triton.jit
def _uniform(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The output function of Steele, Lea and Flood's SplitMix64, at `ids` in the stream `key`."""
    bits = key + (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits ^= bits >> 31
    return ((bits >> 12).to(tl.float32) + 0.5) * 2.220446049250313e-16


@triton.jit
def _as_float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)


@triton.jit
def _ordered(value: tl.tensor) -> tl.tensor:
    """An integer that rises with the float."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)


@triton.jit
def _unordered(number: tl.tensor) -> tl.tensor:
    bits = number.to(tl.int32)
    return _as_float(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
