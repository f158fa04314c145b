"""The linear kernel follows its written rule exactly, at shapes that reach all of its paths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep_shard.backends.cpu._kernels import instruction_sets
from tests.shard.harness import cpu_backend


def multiply(backend, x, weight, dtype=torch.float32):
    matrix = backend.matrix(*weight.shape)
    backend.write_columns(matrix, 0, weight, None)
    padded = backend.buffer(*x.shape, backend.dtype).copy_(x)
    out = backend.buffer(len(x), len(weight), dtype)
    backend.record(lambda: backend.linear(padded, matrix, out))(len(x))
    return out


def by_the_rule(x, weight):
    """A product of 16-bit values is exact in float32, so multiplying and adding is an FMA."""
    total = torch.zeros(len(x), len(weight))
    for k in sorted(range(x.shape[1]), key=lambda k: k ^ 1):
        total += x[:, k, None].float() * weight[:, k].float()
    return total


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", instruction_sets())
def test_each_output_is_one_sum_in_a_fixed_order(kernels, dtype):
    backend, generator = cpu_backend(dtype, kernels, threads=3), torch.Generator().manual_seed(0)

    def check(rows, columns, depth):
        x, weight = (
            torch.randn(size, depth, generator=generator).to(backend.dtype)
            for size in (rows, columns)
        )
        assert torch.equal(multiply(backend, x, weight), by_the_rule(x, weight))

    # Several bands of rows, and several stretches of k with several panels to a task.
    check(205, 70, 64)
    check(50, 1200 if kernels != "portable" else 40, 2100)
    for rows in range(1, 27):
        check(rows, 33 + rows, 30 + 3 * rows)


@pytest.mark.parametrize("kernels", instruction_sets())
def test_the_odd_product_is_added_first_and_denormals_are_zero(kernels):
    backend = cpu_backend(kernels=kernels)
    x = torch.tensor([[2.0**24, 0, 2, 1], [1e-39, 0, 0, 0]]).bfloat16()
    weight = torch.tensor([[1.0] * 4, [1e30, 0, 0, 0]]).bfloat16()
    out = multiply(backend, x, weight)
    assert out[0, 0] == 2**24 + 2
    assert out[1, 1] == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", instruction_sets())
def test_outputs_round_to_nearest_even_and_stay_finite(kernels, dtype):
    backend = cpu_backend(dtype, kernels)
    every = torch.arange(2**16).to(torch.int16).view(backend.dtype)
    values = every[every.isfinite() & ((every.abs() > 1e-30) | (every == 0))][:, None]
    factors = torch.tensor([[1.0], [1.5], [0.3], [-1 / 64], [3.0]]).to(backend.dtype)
    largest = torch.finfo(backend.dtype).max
    expected = (factors.float() * values.float().T).clamp(-largest, largest).to(backend.dtype)
    assert torch.equal(multiply(backend, factors, values, backend.dtype), expected)


@given(gate=st.floats(-200, 200, width=16), up=st.floats(-4, 4, width=16))
def test_the_gate_is_silu(gate, up):
    backend = cpu_backend("float16")
    matrix = backend.matrix(1, 1, gated=True)
    for half, value in enumerate([gate, up]):
        backend.write_columns(matrix, 0, torch.tensor([[value]]).half(), half)
    x, out = backend.buffer(1, 1, torch.half).fill_(1), backend.buffer(1, 1, torch.half)
    backend.record(lambda: backend.gated_linear(x, matrix, out))(1)
    expected = torch.nn.functional.silu(torch.tensor(gate, dtype=torch.float64)) * up
    assert out.item() == pytest.approx(expected.item(), rel=2**-10, abs=2**-24)
