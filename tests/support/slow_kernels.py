"""What the kernels should compute, written plainly in float64."""

import math

import numpy as np

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def normalize(rows, gain, epsilon, bias=0, subtract_mean=False):
    rows = rows.astype(np.float64)
    if subtract_mean:
        rows = rows - rows.mean(axis=1, keepdims=True)
    return rows / np.sqrt((rows**2).mean(axis=1, keepdims=True) + epsilon) * gain + bias


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def rotate(heads, frequencies, scale):
    """`heads` is [position, head, dim]. Angles are float32, as they are in training."""
    angles = np.arange(len(heads), dtype=np.float32)[:, None, None] * frequencies
    low, high = np.split(heads, 2, axis=-1)
    turned = (low + 1j * high) * np.exp(1j * angles.astype(np.float64)) * scale
    return np.concatenate([turned.real, turned.imag], axis=-1)


def attend(queries, keys, values, scale, window=None, sinks=None):
    """Causal attention over [position, head, dim]. Neighbouring queries share a KV head."""
    group_size = queries.shape[1] // keys.shape[1]
    is_visible = np.tri(len(queries), dtype=bool)
    is_visible &= ~np.tri(len(queries), k=-(window or len(queries)), dtype=bool)
    outputs = []
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head // group_size].T * scale
        sink = np.full((len(scores), 1), -np.inf if sinks is None else sinks[head])
        scores = np.hstack([np.where(is_visible, scores, -np.inf), sink])
        shares = np.exp(log_softmax(scores))[:, :-1]
        outputs.append(shares @ values[:, head // group_size])
    return np.concatenate(outputs, axis=1)


def _split_mix(key, index):
    bits = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


def sample(logits, sampling, history, mask):
    """The token after `history`."""
    logits = np.array(logits, np.float64)
    for token_id, bias in sampling.logit_bias:
        logits[token_id] += bias
    for token_id in set(history):
        logits[token_id] *= sampling.repetition_penalty ** -np.sign(logits[token_id])
        if count := history[sampling.prompt_length :].count(token_id):
            logits[token_id] -= sampling.presence_penalty + sampling.frequency_penalty * count
    if len(history) < sampling.suppressed_until:
        logits[list(sampling.suppressed_ids)] = -np.inf
    if mask is not None:
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        logits[np.setdiff1d(range(len(logits)), allowed)] = -np.inf
    if not sampling.temperature:
        return logits.argmax()
    token_ids = np.argsort(-logits)[: sampling.top_k or None].tolist()
    shares = np.exp(log_softmax(logits[token_ids] / sampling.temperature))
    is_kept = (shares.cumsum() - shares < sampling.top_p) & (shares > sampling.min_p * shares[0])
    key = _split_mix(_split_mix(_split_mix(sampling.seed, 0), sampling.choice), len(history))
    waits = -np.log1p([-_split_mix(key, token_id) / 2**64 for token_id in token_ids])
    return token_ids[np.argmin(waits[is_kept] / shares[is_kept])]
