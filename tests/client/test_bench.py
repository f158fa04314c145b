import asyncio
import json
from itertools import count

import pytest

from lockstep_client.bench.cli import main
from lockstep_client.bench.figures import summarize
from lockstep_client.load.openai_stream import read_stream
from lockstep_client.load.sender import Sender
from lockstep_client.load.target import Reply, Request
from lockstep_client.workloads import WORKLOADS
from tests.client.loopback import Loopback

LENGTHS = ["--input-tokens", 70, "--output-tokens", 5]


@pytest.fixture
def bench(capsys, tmp_path):
    def run(*words):
        path = tmp_path / "result.json"
        status = main([str(word) for word in (*words, "--json", path)])
        runs = json.loads(path.read_text())["runs"] if path.exists() else None
        return status, runs, "".join(capsys.readouterr())

    return run


def test_a_sweep_over_http_gives_table_json_and_plot(tiny_server, bench, tmp_path):
    plot = tmp_path / "plot.png"
    status, runs, output = bench(tiny_server.url, *LENGTHS, "--concurrency", "1,4", "--plot", plot)
    assert status == 0, output
    counts = [(run["input_tokens"], run["output_tokens"], run["cached_tokens"]) for run in runs]
    assert counts == [(140, 10, 0), (560, 40, 0)]
    assert all(run["has_logprobs"] for run in runs)
    assert "4 clients" in output
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_named_workload_runs_over_grpc_at_an_arrival_rate(tiny_server, bench):
    flags = ["--workload", "etl", "--divisor", 64, "--rate", 200, "--requests", 27]
    status, (run,), output = bench(f"grpc://{tiny_server.grpc_address}", *flags)
    assert status == 0, output
    etl = WORKLOADS["etl"].scaled(64)
    assert run["input_tokens"] == sum(etl.input_tokens)
    assert run["output_tokens"] == sum(etl.output_tokens)


def test_a_workload_that_is_too_long_is_refused_with_a_divisor_that_works(bench):
    with Loopback(context=400) as server:
        status, _, output = bench(server.url, "--workload", "prefill")
        assert (status, "Use --divisor 6." in output) == (2, True)
        assert bench(server.url, "--workload", "prefill", "--divisor", 6)[0] == 0


def test_failures_and_short_answers_are_reported(bench):
    calls = count()
    flags = ["--input-tokens", 9, "--output-tokens", 20, "--requests", 5]
    with Loopback(ignores=("ignore_eos",), fails=lambda _: next(calls) == 5 and 429) as server:
        status, (run,), output = bench(server.url, *flags)
    assert (status, run["output_tokens"]) == (1, 4 * 8)
    assert "1 failed" in output
    assert "4 answers ended early" in output


@pytest.mark.parametrize(
    "flags",
    [["--rate", "nan"], ["--concurrency", "1,0"], ["--input-tokens", "4"], ["--plot", "a.txt"]],
)
def test_bad_arguments_are_named(flags, capsys):
    with Loopback() as server, pytest.raises(SystemExit, match="2"):
        main([server.url, *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def test_figures_follow_their_definitions():
    replies = [
        Reply(sent=0, ended=4, arrivals=[(1, 1), (2, 1), (4, 4)]),
        Reply(sent=1, ended=5, arrivals=[(4, 2)]),
        Reply(sent=2, ended=8, arrivals=[(2, 1), (7, 1)], error="broken"),
    ]
    figures = summarize([Request([1] * 12, 6)] * 3, replies, concurrency=3)
    assert (figures.input_tokens_per_second, figures.output_tokens_per_second) == (3, 1)
    assert (figures.time_to_first_token.p50, figures.time_to_first_token.max) == (2, 3)
    assert (figures.time_between_tokens.p50, figures.time_between_tokens.max) == (0.5, 1)
    assert (figures.longest_pause, figures.short_answers, figures.errors) == (2, 1, {"broken": 1})


class Gate:
    """Answers only once `wanted` requests are open together."""

    def __init__(self, wanted):
        self.wanted, self.open, self.most_open = wanted, 0, 0
        self.full = asyncio.Event()

    async def generate(self, request, reply):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        if self.open == self.wanted:
            self.full.set()
        await self.full.wait()
        await asyncio.sleep(0)
        self.open -= 1
        reply.answer.text = request.prompt


def test_clients_bound_the_open_requests_and_an_arrival_rate_does_not():
    requests = [Request(str(index), 1) for index in range(20)]
    closed, opened = Gate(3), Gate(20)
    replies = asyncio.run(Sender(closed, 30).with_clients(requests, 3))
    asyncio.run(Sender(opened, 30).at_rate(requests, 5000))
    assert (closed.most_open, opened.most_open) == (3, 20)
    assert [reply.answer.text for reply in replies] == [request.prompt for request in requests]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_stream_reads_alike_however_it_is_cut(size):
    data = (
        'data:{"choices":[{"text":"é\u2028","token_ids":[1,2]}]}\n\n: hi\n\ndata: [DONE]'.encode()
    )

    async def pieces():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    asyncio.run(read_stream(pieces(), reply := Reply()))
    assert (reply.answer.text, reply.answer.ids, reply.output_tokens) == ("é\u2028", [1, 2], 2)
