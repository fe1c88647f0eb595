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


def attend(queries, keys, values, scale):
    """Causal attention over [position, head, dim]. Neighbouring queries share a KV head."""
    group_size = queries.shape[1] // keys.shape[1]
    is_visible = np.tri(len(queries), dtype=bool)
    outputs = []
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head // group_size].T * scale
        shares = np.exp(log_softmax(np.where(is_visible, scores, -np.inf)))
        outputs.append(shares @ values[:, head // group_size])
    return np.concatenate(outputs, axis=1)
