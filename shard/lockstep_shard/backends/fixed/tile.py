"""A fixed number of a step's rows, which go through the whole model together."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep_shard.backends.fixed.device import Device

T = TypeVar("T")


class Tile:
    """The last row is repeated to fill it. Its copies compute and write just what it does, so a
    batch of one is a full batch like any other, and nothing has to be masked.

    Which rows they are is data, not a constant, so one compiled graph serves every tile.
    """

    def __init__(self, device: Device, start: int, stop: int) -> None:
        self.device = device
        self.count = min(device.shapes.rows, stop - start)
        self.rows = np.minimum(np.arange(start, start + device.shapes.rows), stop - 1)
        self._index = device.upload(self.rows)
        self._kept: dict[Hashable, object] = {}

    def read(self, buffer: Tensor) -> Tensor:
        return buffer.index_select(0, self._index)

    def write(self, buffer: Tensor, values: Tensor) -> None:
        buffer.index_copy_(0, self._index, values)

    def of(self, indices: Tensor) -> NDArray[np.int64]:
        """Its part of an array on the host."""
        return indices.numpy()[self.rows].astype(np.int64)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what all layers share."""
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])
