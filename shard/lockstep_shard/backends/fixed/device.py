"""Where the fixed-shape ops run, and the shapes that they take there."""

import importlib
import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep_shard.errors import ShardError


class Shapes(NamedTuple):
    """Part of the arithmetic. Each is a multiple of 4, and the first two of 32, so that no tensor
    has a tail which vectorized code would leave to scalar code."""

    # The one tile of a linear layer.
    rows: int
    columns: int
    # Attention takes this many runs of queries at once, each against one span of keys.
    runs: int
    queries: int
    span: int


CPU_SHAPES = Shapes(rows=32, columns=32, runs=4, queries=8, span=128)
NEURON_SHAPES = Shapes(rows=64, columns=128, runs=8, queries=16, span=512)


@dataclass(frozen=True)
class Device:
    # Goes into the fingerprint.
    name: str
    kind: torch.device
    shapes: Shapes
    # Ends a graph, on a device that compiles what it has recorded.
    flush: Callable[..., None] = lambda wait=False: None

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.kind)


def cpu() -> Device:
    """The order of a tile's sums is the maths library's, which picks it by processor."""
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {_vendor()}"
    return Device(
        f"portable, torch {torch.__version__}, {processor}", torch.device("cpu"), CPU_SHAPES
    )


def xla(chip: str) -> Device:
    """For Inf2 and Trn1."""
    torch_xla = _require("torch_xla", chip, "torch-neuronx 2.9, which brings torch-xla")
    importlib.import_module("torch_xla.distributed.xla_backend")
    found = importlib.import_module("torch_xla.runtime").device_type()
    if found != "NEURON" and found != chip:
        raise ShardError(f"There are {chip} chips, but torch-xla would run on the {found}.")
    # Without this, as torch-xla's own spawner does it, collectives take the group to be one rank.
    model = importlib.import_module("torch_xla.core.xla_model")
    model.set_replication(torch_xla.device(), model.get_xla_supported_devices())
    name = f"neuron, {chip}, xla {torch_xla.__version__}, compiler {_compiler()}"
    return Device(name, torch_xla.device(), NEURON_SHAPES, torch_xla.sync)


def native(chip: str) -> Device:
    """For Trn2 and later."""
    _require("torch_neuronx", chip, "torch-neuronx 2.13 or later")
    try:
        kind = torch.device("neuron")
    except RuntimeError as error:
        raise ShardError(
            f"{chip} needs torch-neuronx 2.13 or later. The one here has no native device."
        ) from error
    return Device(
        f"neuron, {chip}, torch {torch.__version__}, compiler {_compiler()}", kind, NEURON_SHAPES
    )


def _require(module: str, chip: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ShardError(
            f"There are {chip} chips, which need {package}: {error}. "
            "--backend cpu leaves them unused."
        ) from error


def _compiler() -> str:
    return next((each.version for each in metadata.distributions(name="neuronx-cc")), "none")


def _vendor() -> str:
    try:
        with open("/proc/cpuinfo") as file:
            return next((line.split()[-1] for line in file if line.startswith("vendor_id")), "")
    except OSError:
        return ""
