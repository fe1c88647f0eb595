"""Rotary position frequencies, under the scalings that checkpoints declare."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ropeway.compute import elementary
from ropeway.compute.program import Angles, Program, QueryGrowth
from ropeway.models.checkpoint.config import Config

_Frequencies = NDArray[np.float32]
_UNSUPPORTED = {"extrapolation_factor": 1, "alpha": 1}


@dataclass(frozen=True)
class Rope:
    frequencies: _Frequencies
    scale: float = 1.0
    reach_positions: int = 0
    """How far the scaling stretches the context, if the config need not say so itself."""
    long_frequencies: _Frequencies | None = None
    short_context_tokens: int | None = None
    """A longer text takes `long_frequencies`."""
    query_growth: QueryGrowth | None = None


def rotations(program: Program) -> list[object]:
    """A program's rotary settings, for cache keys: a config read anew leaves nothing stale."""
    return [
        (op.frequencies.tolist(), op.scale, np.asarray(op.long_frequencies).tolist())
        for op in program.ops
        if isinstance(op, Angles)
    ]


def declared_rope(config: Config) -> Config:
    """`rope_parameters`, or the older `rope_scaling`."""
    scaling = config.section("rope_scaling")
    return scaling if scaling.fields else config.section("rope_parameters")


def read_rope(config: Config, rotated_dim: int, max_positions: int) -> Rope:
    declared = declared_rope(config).fields
    defaults = {
        "rope_type": declared.get("type", "default"),
        "rope_theta": config.number("rope_theta", 10_000),
        "original_max_position_embeddings": max_positions,
        "max_position_embeddings": max_positions,
        "partial_rotary_factor": config.number("partial_rotary_factor", 1),
    }
    overrides = {}
    if (name := "original_max_position_embeddings") in config:
        overrides[name] = config.size(name)
    parameters = Config(config.path, defaults | declared | overrides)
    exponents = np.arange(0, rotated_dim, 2, dtype=np.float32) / np.float32(rotated_dim)
    wavelengths = elementary.power(parameters.positive("rope_theta"), exponents)
    frequencies = np.reciprocal(wavelengths.astype(np.float32))
    parameters.refuse_unless_neutral(_UNSUPPORTED)
    rope = parameters.choice("rope_type", _SCALINGS)(frequencies, parameters)
    if rate := parameters.number("llama_4_scaling_beta", 0):
        period_tokens = parameters.size("original_max_position_embeddings")
        rope = replace(rope, query_growth=QueryGrowth(rate, period_tokens))
    # As YaRN's authors and GGUF define it. `attention_factor` replaces the scale instead.
    return replace(rope, scale=rope.scale * parameters.positive("attn_factor", 1))


def _log(number: float) -> float:
    return float(elementary.log(number))


def _unscaled(frequencies: _Frequencies, parameters: Config) -> Rope:
    return Rope(frequencies)


def _linear(frequencies: _Frequencies, parameters: Config) -> Rope:
    return Rope(frequencies / np.float32(parameters.positive("factor")))


def _proportional(frequencies: _Frequencies, parameters: Config) -> Rope:
    slowed = frequencies / np.float32(parameters.positive("factor", 1))
    slowed[int(parameters.share("partial_rotary_factor", 1) * len(slowed)) :] = 0
    return Rope(slowed)


def _slowed(frequencies: _Frequencies, factor: float, shares: NDArray[np.floating]) -> _Frequencies:
    """The frequencies, each moved its share of the way to being `factor` times slower."""
    shares = np.clip(shares, 0, 1)
    return np.asarray(frequencies * (1 - shares) + frequencies / factor * shares, np.float32)


def _llama3(frequencies: _Frequencies, parameters: Config) -> Rope:
    turns = frequencies * parameters.size("original_max_position_embeddings") / (2 * math.pi)
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    shares = (high - turns) / max(high - low, 1e-9)
    return Rope(_slowed(frequencies, parameters.positive("factor"), shares))


def _yarn(frequencies: _Frequencies, parameters: Config) -> Rope:
    trained_positions = parameters.size("original_max_position_embeddings")
    stretch = parameters.size("max_position_embeddings") / trained_positions
    factor = parameters.positive("factor", stretch)
    count, theta = len(frequencies), parameters.positive("rope_theta")
    if theta == 1:
        raise parameters.refusal("rope_theta", "YaRN needs frequencies that differ")

    def index_that_turns(times: float) -> float:
        wavelength = trained_positions / (times * 2 * math.pi)
        return count * _log(wavelength) / _log(theta)

    first = index_that_turns(parameters.number("beta_fast", 0) or 32)
    last = index_that_turns(parameters.number("beta_slow", 0) or 1)
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    shares = (np.arange(count) - first) / (last - first or 0.001)

    growth = 0.1 * _log(max(factor, 1))
    above, below = parameters.number("mscale", 0), parameters.number("mscale_all_dim", 0)
    scale = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    scale = parameters.number("attention_factor", scale)
    return Rope(_slowed(frequencies, factor, shares), scale, round(trained_positions * factor))


def _longrope(frequencies: _Frequencies, parameters: Config) -> Rope:
    def divided_by(name: str) -> _Frequencies:
        factors = np.array(parameters.numbers(name, len(frequencies)), np.float32)
        if not factors.all():
            raise parameters.refusal(name, "may not hold a zero")
        return frequencies / factors

    trained_positions = parameters.size("original_max_position_embeddings", minimum=2)
    long, short = divided_by("long_factor"), divided_by("short_factor")
    stretch = parameters.size("max_position_embeddings") / trained_positions
    growth = _log(max(parameters.number("factor", stretch), 1)) / _log(trained_positions)
    usual_scale = parameters.number("attention_factor", math.sqrt(1 + growth))
    scale = parameters.number("short_mscale", usual_scale)
    if parameters.number("long_mscale", usual_scale) != scale:
        raise parameters.refusal("long_mscale", "must equal short_mscale")
    if np.array_equal(short, long):
        return Rope(short, scale)
    return Rope(short, scale, long_frequencies=long, short_context_tokens=trained_positions)


_SCALINGS: dict[str, Callable[[_Frequencies, Config], Rope]] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,  # It differs only past `max_position_embeddings`, where we never go.
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
