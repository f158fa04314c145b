"""A whole model on two ranks of the CUDA back end, through the shard's own start-up and runner."""

import multiprocessing

import pytest
import torch

from lockstep_launcher.devices.backend import has_cpu_kernels
from lockstep_proto.control_pb2 import ShardStart
from lockstep_proto.settings_pb2 import Devices, Settings
from lockstep_shard.backends.opening import open_backend
from tests.accelerators.backends import needs_triton
from tests.shard.harness import CAPACITY, Harness, random_tokens

PROMPTS = [random_tokens(37), random_tokens(2, seed=1)]


def run_rank(model, folder, rank):
    settings = Settings(
        backend="cuda", dtype="float16", transport="gloo", num_shard=2, capacity=CAPACITY
    )
    settings.devices.CopyFrom(Devices(count=1, graph_sizes=[4]))
    backend = open_backend(ShardStart(settings=settings, rank=rank, rendezvous_folder=str(folder)))
    # Warm-up is for speed, and at these sizes would take the interpreter minutes.
    backend.warm_up_rows, backend.logit_rows = lambda most: [], 4
    shard = Harness(model, dtype="float16", backend=backend, rank=rank, num_shard=2)
    for layer in shard.runner.target.model.cache:
        layer.fill_(torch.nan)
    answers = shard.generate(PROMPTS, 2, chunk=33)
    return [[(token.id, token.logprob) for token in answer] for answer in answers]


@needs_triton
@pytest.mark.skipif(not has_cpu_kernels(), reason="the CPU's kernels are not compiled")
def test_scattered_pages_among_nan_match_the_cpu(tiny_model, tmp_path):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        first, second = pool.starmap(run_rank, [(tiny_model, tmp_path, rank) for rank in (0, 1)], 1)
    assert first == second
    expected = Harness(tiny_model, dtype="float16").generate(PROMPTS, 2)
    for ours, theirs in zip(first, expected, strict=True):
        assert [id for id, _ in ours] == [token.id for token in theirs]
        assert [value for _, value in ours] == pytest.approx([t.logprob for t in theirs], abs=0.01)
