"""Rope tables, which depend on the model's settings and never on a serving limit or a machine.

Maths libraries differ in the last bit of pow, sin and cos. So the frequencies come from decimal
arithmetic, and the sines from a series in float64 additions and multiplications, which IEEE 754
defines exactly.
"""

import math
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

from lockstep_shard.config import ModelConfig

_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]
_PIECE_POSITIONS = 4096


def rope_table(config: ModelConfig, positions: int) -> NDArray[np.float32]:
    """For each position, head_dim / 2 cosines and then as many sines."""
    turns_per_position = np.array(_frequencies(config)) / math.tau
    table = np.empty((positions, config.head_dim), np.float32)
    for start in range(0, positions, _PIECE_POSITIONS):
        stop = min(positions, start + _PIECE_POSITIONS)
        turns = np.outer(np.arange(start, stop), turns_per_position)
        table[start:stop] = _sine(np.hstack([turns + 0.25, turns]))
    return table


def _frequencies(config: ModelConfig) -> list[float]:
    exact, theta = Context(prec=30), Decimal(config.rope_theta)
    exponents = [exact.divide(-i, config.head_dim) for i in range(0, config.head_dim, 2)]
    frequencies = [float(exact.power(theta, exponent)) for exponent in exponents]
    scaling = config.rope_scaling
    if scaling is None:
        return frequencies
    # Llama 3 slows the waves that turn few times in the original context, keeps those that turn
    # often, and blends the ones between.
    scaled = []
    for frequency in frequencies:
        turns = scaling.original_context * frequency / math.tau
        width = scaling.high_freq_factor - scaling.low_freq_factor
        kept = min(1.0, max(0.0, (turns - scaling.low_freq_factor) / width))
        scaled.append(frequency * (kept + (1 - kept) / scaling.factor))
    return scaled


def _sine(turns: NDArray[np.float64]) -> NDArray[np.float64]:
    half_turns = np.rint(2 * turns)
    angle = (turns - half_turns / 2) * math.tau
    square, series = angle * angle, np.zeros_like(angle)
    for coefficient in reversed(_SINE_SERIES):
        series = series * square + coefficient
    return np.where(half_turns % 2 == 0, angle, -angle) * series
