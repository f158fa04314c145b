"""Reads rows of a checkpoint's tensors, a few MiB at a time, and keeps a digest of them."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep_shard.checkpoint import weight_files
from lockstep_shard.config import ModelError

PIECE_BYTES = 4 << 20
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Stored(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str


class CheckpointReader:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.folder = folder
        self._dtype = dtype
        self._tensors: dict[str, Stored] = {}
        for name in weight_files(folder):
            self._tensors |= _read_header(folder / name)
        # The sum of the counted rows' hashes. Being a sum, it does not depend on the split.
        self.digest = 0

    def rows(
        self, name: str, shape: tuple[int, ...], rows: range, counted: range | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields (offset in `rows`, values) rounded to 16 bits. A vector is one row.

        Each piece is valid until the next. Of a row that several ranks hold, only one may count it.
        """
        stored = self._find(name, shape)
        dtype, width = DTYPES[stored.dtype], shape[-1]
        piece_rows = max(1, min(len(rows), PIECE_BYTES // (width * dtype.itemsize)))
        piece = torch.empty(piece_rows, width, dtype=dtype)
        # Mapping the file would count every page that was read against the shard's memory.
        with stored.path.open("rb") as file:
            file.seek(stored.offset + rows.start * width * dtype.itemsize)
            for offset in range(0, len(rows), piece_rows):
                part = rows[offset : offset + piece_rows]
                raw = piece[: len(part)]
                if file.readinto(raw.view(torch.uint8).numpy().data) != raw.nbytes:
                    raise ModelError(f"{stored.path} was cut short while {name} was being read.")
                values = self._round(name, raw)
                self._count(name, part, values, rows if counted is None else counted)
                yield offset, values

    def differs(self, name: str, other: str, shape: tuple[int, ...], rows: range) -> bool:
        """Whether there is a tensor `name`, and these rows of it are not those of `other`."""
        if name not in self._tensors:
            return False
        hashes = {name: xxhash.xxh3_128(), other: xxhash.xxh3_128()}
        for each, state in hashes.items():
            for _, values in self.rows(each, shape, rows, counted=range(0)):
                state.update(values.view(torch.uint8).numpy().data)
        return hashes[name].digest() != hashes[other].digest()

    def _find(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self._tensors.get(name)
        if stored is None:
            raise ModelError(f"The weights in {self.folder} have no tensor {name}.")
        if stored.shape != shape:
            raise ModelError(
                f"{name} in {stored.path} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if stored.dtype not in DTYPES:
            raise ModelError(
                f"{name} in {stored.path} is {stored.dtype}; Lockstep reads {', '.join(DTYPES)}."
            )
        return stored

    def _round(self, name: str, raw: Tensor) -> Tensor:
        values = raw.to(self._dtype)
        if values is not raw and values.isinf().any():
            raise ModelError(
                f"{name} in {self.folder} has values that are too large for {self._dtype}. "
                "--dtype bfloat16 has the wider range."
            )
        return values

    def _count(self, name: str, part: range, values: Tensor, counted: range) -> None:
        seed = xxhash.xxh3_64_intdigest(name.encode())
        for row, data in zip(part, values.view(torch.uint8).numpy(), strict=True):
            if row in counted:
                self.digest += xxhash.xxh3_128_intdigest(data, seed ^ row)


def _read_header(path: Path) -> dict[str, Stored]:
    """The library validates the file, so that tensors lie in order and without gaps."""
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            found = {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
        with path.open("rb") as raw:
            offset = 8 + int.from_bytes(raw.read(8), "little")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the weights in {path}: {error}.") from error
    tensors = {}
    for name, (shape, dtype) in found.items():
        tensors[name] = Stored(path, offset, shape, dtype)
        offset += math.prod(shape) * _bits(dtype) // 8
    return tensors


def _bits(dtype: str) -> int:
    digits = "".join(filter(str.isdigit, dtype.split("_")[0]))
    return int(digits or 8)
