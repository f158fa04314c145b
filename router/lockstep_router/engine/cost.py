"""Estimates how long a step takes, so that prefill can be cut to fit."""

import math
from dataclasses import dataclass

from lockstep_proto.shard_pb2 import StepCost

# How far one step's timing moves the estimate, and the most that it may be off by to count.
_LEARNING_RATE = 0.25
_OUTLIER = 4.0


@dataclass(slots=True)
class Load:
    """The size of a forward pass: its rows, and the sum of their positions."""

    tokens: int = 0
    attended: int = 0

    def add(self, position: int, count: int) -> None:
        self.tokens += count
        self.attended += count * position + count * (count - 1) // 2


class CostModel:
    def __init__(self, cost: StepCost) -> None:
        # A timing of zero would make every ratio meaningless.
        self.token_seconds = max(cost.token_seconds, 1e-9)
        self.floor_seconds = max(cost.floor_seconds, self.token_seconds)
        self.context_seconds = max(cost.context_seconds, 0.0)
        # Measured time over estimated time, lately.
        self._scale = 1.0

    def work(self, load: Load) -> float:
        """The seconds of arithmetic in a load, as if reading the weights took no time."""
        return load.tokens * self.token_seconds + load.attended * self.context_seconds

    def seconds(self, tokens: int, attended: float) -> float:
        """The time of a pass, by the start-up timings.

        Reading weights and multiplying overlap, but not perfectly, so rows below the floor are
        cheap and not free. Speculation would otherwise never give up on drafts that always fail.
        """
        linear = math.hypot(self.floor_seconds, tokens * self.token_seconds)
        return linear + attended * self.context_seconds

    def tokens_within(self, seconds: float, load: Load, position: int) -> int:
        """How many tokens from `position` on can join a load before the step takes `seconds`."""
        spare = max(seconds / self._scale, self.floor_seconds) - self.work(load)
        if spare <= 0:
            return 0
        # The root of n * first + n^2 * context_seconds / 2 = spare.
        first = self.token_seconds + position * self.context_seconds
        return int(2 * spare / (first + math.sqrt(first**2 + 2 * self.context_seconds * spare)))

    def observe(self, load: Load, seconds: float) -> None:
        """Corrects the start-up timings by a step that ran."""
        linear = max(self.floor_seconds, load.tokens * self.token_seconds)
        ratio = seconds / (self._scale * (linear + load.attended * self.context_seconds))
        self._scale *= min(max(ratio, 1 / _OUTLIER), _OUTLIER) ** _LEARNING_RATE
        self._scale = min(max(self._scale, 1e-3), 1e3)
