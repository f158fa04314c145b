"""From settings to a shard that can run steps: self-test, load, warm up."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import torch

from lockstep_proto.control_pb2 import ShardStart
from lockstep_proto.settings_pb2 import Settings
from lockstep_proto.shard_pb2 import ShardInfo
from lockstep_shard.backends.base import Backend
from lockstep_shard.backends.cpu import collectives
from lockstep_shard.backends.cpu.backend import CpuBackend, choose_kernels
from lockstep_shard.config import ModelConfig, read_config
from lockstep_shard.executor import Executor
from lockstep_shard.footprint import weight_bytes
from lockstep_shard.llama import ARITHMETIC_VERSION, Llama
from lockstep_shard.runner import Runner
from lockstep_shard.self_test import self_test
from lockstep_shard.split import split_model
from lockstep_shard.timing import measure_cost
from lockstep_shard.weights import Weights


class Shard(NamedTuple):
    runner: Runner
    info: ShardInfo
    weight_bytes: int


def open_backend(start: ShardStart) -> Backend:
    settings = start.settings
    # Torch only loads and tests; a thread pool of its own would compete with the kernels'.
    torch.set_num_threads(1)
    peers = collectives.join(
        settings.transport,
        Path(start.rendezvous_folder),
        start.rank,
        settings.num_shard,
        start.spin,
    )
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}[settings.dtype]
    kernels = choose_kernels(settings.cpu_kernels, dtype)
    return CpuBackend(dtype, kernels, start.num_threads, start.spin, peers)


def load_shard(backend: Backend, settings: Settings, rank: int) -> Shard:
    capacity = settings.capacity
    models = [model for model in (settings.model, settings.draft_model) if model.path]
    folders = [Path(model.path) for model in models]
    configs = [read_config(Path(m.path)).stretched(m.rope_scaling, m.rope_factor) for m in models]
    splits = [split_model(config, settings.num_shard) for config in configs]
    # Before the weights are loaded, so that its matrices do not add to the peak of memory.
    for config, slices in zip(configs, splits, strict=True):
        self_test(backend, config, slices, rank)

    executors, digests, costs, size = [], [], [], 0
    for folder, config, slices in zip(folders, configs, splits, strict=True):
        weights = Weights(backend, config, slices, rank, folder)
        model = Llama(backend, config, slices, rank, weights, capacity)
        executors.append(Executor(backend, model, capacity))
        digests.append(weights.digest)
        costs.append(measure_cost(backend, executors[-1], config, capacity))
        size += weight_bytes(config, slices[rank])

    has_draft = len(folders) > 1
    info = ShardInfo(
        rank=rank,
        arithmetic=_describe_arithmetic(backend, settings.dtype, configs[0]),
        weights_digest=digests[0].to_bytes(16, "little"),
        cost=costs[0],
        draft_cost=costs[1] if has_draft else None,
    )
    runner = Runner(backend, capacity, executors[0], executors[1] if has_draft else None)
    return Shard(runner, info, size)


def _describe_arithmetic(backend: Backend, dtype: str, config: ModelConfig) -> str:
    shape = dataclasses.asdict(config)
    # A limit on requests, which changes no bit of those that fit.
    del shape["max_position_embeddings"]
    facts = {"backend": backend.name, "version": ARITHMETIC_VERSION, "dtype": dtype, **shape}
    return json.dumps(facts, sort_keys=True)
