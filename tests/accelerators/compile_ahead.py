"""Compiles the kernels for a GPU that is not there, and prints what came of each as JSON.

The real back end records and warms up a one-layer model on tensors that have no memory. Each launch
goes through Triton's own specialization, and stops after compiling.

    TRITON_INTERPRET=0 python -m tests.accelerators.compile_ahead 90 70B:4
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lockstep_proto.settings_pb2 import Capacity, Devices, Settings
from lockstep_shard.backends.cuda import attention, linear, rowwise, sampling, trials
from lockstep_shard.backends.cuda.backend import CudaBackend
from lockstep_shard.backends.cuda.gpu import Gpu
from lockstep_shard.config import ModelConfig
from lockstep_shard.llama import Llama
from lockstep_shard.split import split_model
from lockstep_shard.weights import Weights

# Processors, and the shared memory that a program may have.
GPUS = {80: (108, 163 << 10), 86: (72, 99 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10)}
MODELS = {
    "8B": ModelConfig(128256, 4096, 14336, 1, 32, 8, 128, 1e-5, 131072, False, 5e5, None),
    "70B": ModelConfig(128256, 8192, 28672, 1, 64, 8, 128, 1e-5, 131072, False, 5e5, None),
}
CAPACITY = Capacity(
    page_size=32,
    num_pages=80_000,
    max_step_sequences=132,
    max_step_tokens=4360,
    max_sequence_tokens=131072,
)


def compile_only(capability, compiled):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)

    def launch(kernel, grid, *arguments, **options):
        result = kernel.warmup(*arguments, grid=grid, **options, enable_fp_fusion=False)
        if result.hash not in compiled:
            ptx = result.asm["ptx"]
            instructions = [name for name in ("mma.sync", "wgmma", "cp.async") if name in ptx]
            compiled[result.hash] = {
                "kernel": result.name,
                "options": options,
                "shared": result.metadata.shared,
                "instructions": instructions,
            }

    for module in (attention, linear, rowwise, sampling):
        module.launch = launch


def run(gpu, config, num_shard, dtype, compiled):
    """Returns the kernels that a step compiled after warm-up."""
    tiles = [tile for tile in linear.TILES if tile.shared_bytes <= gpu.shared_bytes]
    trials.usable_tiles, trials.can_split = lambda *_, **__: tiles, lambda *_: True
    settings = Settings(capacity=CAPACITY, devices=Devices(graph_sizes=[1, 2, 4, 8, 48]))
    backend, slices = CudaBackend(dtype, gpu, settings), split_model(config, num_shard)
    no_weights = SimpleNamespace(rows=lambda *_: (), digest=0)
    model = Llama(
        backend, config, slices, 0, Weights(backend, config, slices, 0, no_weights), CAPACITY
    )
    for halves, out_type in ((1, torch.float32), (1, dtype), (2, dtype)):
        x, out = backend.buffer(9, config.hidden_size, dtype), backend.buffer(9, 1024, out_type)
        for tile in tiles:
            linear.linear(tile, x, backend.matrix(1024, config.hidden_size, halves == 2), out, 9)

    def step(rows):
        model.forward(rows)
        model.head(draws := min(rows, backend.logit_rows))
        results = torch.empty(draws, 2 * (1 + rows % 9), dtype=torch.int32, device="meta")
        sampling.sample(model.logits, model.logits, results, results)

    for rows in backend.warm_up_rows(CAPACITY.max_step_tokens):
        step(rows)
    warmed = set(compiled)
    for rows in (*range(1, 300), *range(300, CAPACITY.max_step_tokens, 37)):
        step(rows)
    return [compiled[key] for key in compiled.keys() - warmed]


def main(capability, *cases):
    gpu, compiled, late = Gpu(torch.device("meta"), "none", "none", *GPUS[int(capability)]), {}, []
    compile_only(int(capability), compiled)
    for case in cases:
        model, num_shard, dtype = [*case.split(":"), "bfloat16"][:3]
        late += run(gpu, MODELS[model], int(num_shard), getattr(torch, dtype), compiled)
    print(json.dumps({"limit": gpu.shared_bytes, "kernels": list(compiled.values()), "late": late}))


if __name__ == "__main__":
    main(*sys.argv[1:])
