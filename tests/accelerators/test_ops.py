"""The conformance suite: what every back end's ops must do."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch

from lockstep_shard.backends.base import Batch, Draw
from lockstep_shard.backends.fixed import sampling as reference
from lockstep_shard.config import read_config
from lockstep_shard.self_test import self_test
from lockstep_shard.split import split_model
from tests.accelerators.backends import ALL, open_backend
from tests.shard.harness import sampling

CONTEXT = 1100
DTYPES = ["bfloat16", "float16"]
opened = functools.cache(functools.partial(open_backend, context=CONTEXT))
pytestmark = pytest.mark.parametrize("name", ALL)


def random(ops, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(ops.dtype)


def buffer(ops, values, dtype=None):
    return ops.buffer(*values.shape, dtype or values.dtype).copy_(values)


def multiply(ops, x, weight, dtype=torch.float32):
    matrix, out = ops.matrix(*weight.shape), ops.buffer(len(x), len(weight), dtype)
    ops.write_columns(matrix, 0, weight, None)
    x = buffer(ops, x)
    ops.record(lambda: ops.linear(x, matrix, out))(len(x))
    return out.cpu()


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("bfloat16", {}),
        ("float16", {"num_heads": 3, "num_kv_heads": 3, "head_dim": 80, "hidden_size": 72}),
    ],
)
def test_the_start_up_self_test_passes(name, dtype, shape, tiny_model):
    config = dataclasses.replace(read_config(tiny_model), **shape)
    self_test(opened(name, dtype), config, split_model(config, 1), 0)


def test_a_linear_output_depends_on_its_row_and_column_alone(name):
    ops = opened(name, "bfloat16")
    x, weight = random(ops, 140, 144), random(ops, 300, 144, seed=1)
    whole = multiply(ops, x, weight)
    assert torch.allclose(whole.double(), x.double() @ weight.double().T, atol=1e-3)
    for rows, columns in [
        (slice(139, 140), slice(7, 40)),
        (slice(3, 20), slice(299, 300)),
        (slice(70, 140), slice(24, 120)),
    ]:
        assert torch.equal(multiply(ops, x[rows], weight[columns]), whole[rows, columns])


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_round_to_nearest_even_and_stay_finite(name, dtype):
    ops = opened(name, dtype)
    largest = torch.finfo(ops.dtype).max
    x = torch.tensor([[1.5], [-3.0]]).to(ops.dtype)
    weight = torch.cat([random(ops, 62, 1), torch.tensor([[largest], [0]]).to(ops.dtype)])
    expected = (x.float() * weight.float().T).clamp(-largest, largest).to(ops.dtype)
    assert torch.equal(multiply(ops, x, weight, ops.dtype), expected)


class Attention:
    """Two sequences on scattered pages of a cache that is otherwise NaN. Heads are 4 over 2."""

    DIM, GROUP = 24, 2

    def __init__(self, ops):
        self.ops = ops
        self.q, self.k, self.v = (
            random(ops, 2, CONTEXT, heads, self.DIM, seed=seed).float()
            for seed, heads in enumerate((4, 2, 2))
        )
        self.pages = torch.randperm(70, generator=torch.Generator().manual_seed(0)).int()

    def run(self, rows, heads=range(4)):
        """`rows` are pairs of a sequence and a position. Only what they can see is stored."""
        ops, kv = self.ops, slice(heads[0] // self.GROUP, heads[-1] // self.GROUP + 1)
        (cache,) = ops.kv_cache(1, 70, kv.stop - kv.start, self.DIM)
        cache.fill_(torch.nan)
        seen = [(s, p) for s, last in dict(rows).items() for p in range(last + 1)]
        self.store(cache, seen, kv)
        batch, (s, p) = self.batch(rows), torch.tensor(rows).T
        q = buffer(ops, self.q[s, p, heads.start : heads.stop].flatten(1))
        out = ops.buffer(*q.shape, ops.dtype)
        ops.record(lambda: ops.attention(q, cache, self.DIM, batch, self.GROUP, heads.start, out))(
            len(rows)
        )
        return out.cpu().view(len(rows), -1, self.DIM)

    def store(self, cache, rows, kv):
        s, p = torch.tensor(rows).T
        k, v = (buffer(self.ops, x[s, p, kv].flatten(1)) for x in (self.k, self.v))
        batch = self.batch(rows)
        self.ops.record(lambda: self.ops.store_kv(k, v, cache, self.DIM, batch))(len(rows))

    def batch(self, rows):
        sequences, positions = torch.tensor(rows, dtype=torch.int32).T.contiguous()
        return Batch(positions, 35 * sequences, self.pages)

    def expected(self, s, p):
        k, v = (x[s, : p + 1].repeat_interleave(self.GROUP, 1).double() for x in (self.k, self.v))
        scores = torch.einsum("hd,phd->hp", self.q[s, p].double(), k) / math.sqrt(self.DIM)
        return torch.einsum("hp,phd->hd", scores.softmax(1), v)


def test_attention_is_the_same_in_prefill_and_decode_and_for_any_heads(name):
    test = Attention(opened(name, "bfloat16"))
    # More rows than CUDA splits, across the edge of a span or split of every back end.
    rows = [(0, position) for position in range(33)] + [(1, p) for p in range(420, 530)]
    prefill = test.run(rows)
    expected = torch.stack([test.expected(*row) for row in rows])
    assert torch.allclose(prefill.double(), expected, atol=0.02)
    assert torch.equal(test.run([rows[32], rows[-1]]), prefill[[32, -1]])
    assert torch.equal(test.run(rows[-21:-18], range(1, 3)), prefill[-21:-18, 1:3])


def test_pages_are_compared_bit_for_bit_in_every_layer(name):
    test = Attention(opened(name, "bfloat16"))
    cache = test.ops.kv_cache(2, 70, 2, test.DIM)
    test.store(cache[1], [(0, 0)], slice(2))
    written, *empty = test.pages[:3].tolist()
    assert test.ops.pages_equal(cache, *empty)
    assert not test.ops.pages_equal(cache, written, empty[0])


SAMPLINGS = [
    {},
    {"temperature": 1},
    {"temperature": 0.5, "top_k": 3},
    {"temperature": 2, "top_k": 40, "top_p": 0.5},
    {"temperature": 1, "top_p": 0.8, "min_p": 0.1},
    {"temperature": 1, "typical_p": 0.3, "choice_index": 3},
    {"temperature": 1e-4, "top_p": 1e-4},
    {"repetition_penalty": 3, "logit_bias": {5: -100, 6: 1}},
    {"temperature": 0.3, "frequency_penalty": -0.5, "presence_penalty": -2},
]


def sample(ops, logits, draws):
    draws = [draw._replace(sampler=ops.sampler(*draw.sampler)) for draw in draws]
    return ops.sample(buffer(ops, logits), draws)()


def test_all_back_ends_sample_the_same_tokens(name):
    """The portable sampler is the yardstick, since it sorts. Rounded logits make many ties."""
    ops, generator = opened(name, "bfloat16"), np.random.default_rng(0)
    logits = (random(ops, 2 * len(SAMPLINGS), 301).float() * 8).round() / 4
    draws = []
    for row, fields in enumerate(2 * SAMPLINGS):
        tokens = np.append(generator.integers(0, 301, 60), logits[row].argmax()).astype(np.int32)
        mask = generator.bytes(40) if row >= len(SAMPLINGS) else b""
        sampler = opened("portable", "bfloat16").sampler(
            sampling(seed=2**64 - 1 - row, **fields), 30
        )
        draws.append(Draw(sampler, tokens, -1, row % 4, mask))
    draws[0] = draws[0]._replace(given=17)
    scored = sample(ops, logits, draws)
    for row, draw, token in zip(logits, draws, scored, strict=True):
        expected = reference.sample(row.numpy(), draw)
        assert (token.id, token.top_ids) == (expected.id, expected.top_ids)
        logprobs = row.log_softmax(0)[[token.id, *token.top_ids]].tolist()
        assert [token.logprob, *token.top_logprobs] == pytest.approx(logprobs, abs=1e-4)
    assert sample(ops, logits[-1:], draws[-1:]) == scored[-1:]


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_give_nan_and_a_valid_id(name, bad):
    draw = Draw((sampling(temperature=1, top_p=0.5), 1), np.zeros(1, np.int32), top_logprobs=2)
    (token,) = sample(opened(name, "bfloat16"), torch.tensor([[0.0, bad, 1.0]]), [draw])
    assert math.isnan(token.logprob)
    assert (token.id < 3, list(token.top_ids)) == (True, [])
