"""Measures the real router process against a shard that answers at once.

    python -m tests.engine.router_speed

It reports tokens for each second of the router's CPU time, over HTTP with logprobs, so the figure
holds even though the shard and the clients compete with it for cores.
"""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import psutil

from lockstep_proto.channel import Channel
from lockstep_proto.control_pb2 import FromRouter, GroupUp, RouterStart, ToRouter
from lockstep_proto.settings_pb2 import Limits
from lockstep_proto.shard_pb2 import ShardInfo, StepResult
from lockstep_proto.shard_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from tests.engine.fake_shard import make_settings
from tests.support.checkpoints import TINY, build_checkpoint

CLIENTS, TOKENS = 256, 200
USUAL = {"context": 500, "queued": 64, "cached_pages": 2_000}


class InstantShard(ShardServicer):
    async def Describe(self, request, context):
        return ShardInfo()

    async def Run(self, steps, context):
        sequences = {}
        async for step in steps:
            result = StepResult(step_id=step.id)
            for work in step.work:
                if work.HasField("start"):
                    sequences[work.sequence_id] = work.start
                start, answer = sequences[work.sequence_id], result.work.add()
                first = start.num_computed + 1
                start.num_computed += work.num_tokens
                if start.score_prompt_from:
                    for token in start.tokens[first : start.num_computed + 1]:
                        answer.prompt.add(id=token, logprob=-1)
                if start.num_computed >= len(start.tokens):
                    answer.sampled.add(id=65 + start.num_computed % 26, logprob=-1.2345)
            yield result


class Bench:
    def __init__(self, port, router):
        self.port, self.router, self.serial = port, router, 0

    async def request(self, length, tokens):
        """Returns the connection once the request is sent. No two prompts share a page."""
        self.serial += 1
        prompt = [*divmod(self.serial, 256), *[7] * (length - 2)]
        fields = {"prompt": prompt, "max_tokens": tokens, "stream": True, "logprobs": 0}
        body = json.dumps(fields | {"ignore_eos": True})
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(
            "POST /v1/completions HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        return reader, writer

    async def measure(self, context, queued, cached_pages):
        """Tokens for each CPU second, while every client is decoding."""
        for _ in range(cached_pages // 250):
            reader, writer = await self.request(250 * 32, 1)
            assert b"[DONE]" in await reader.read()
            writer.close()
        streams = [await self.request(context, 50 * TOKENS) for _ in range(CLIENTS)]
        for reader, _ in streams:
            await reader.readuntil(b"data: ")
        readers = [asyncio.create_task(discard(reader)) for reader, _ in streams]
        streams += [await self.request(50, 1) for _ in range(queued)]
        while await self.metric("lockstep_requests_queued") < queued:
            await asyncio.sleep(0.1)
        tokens, seconds = await self.progress()
        while (now := await self.progress())[0] - tokens < CLIENTS * TOKENS:
            await asyncio.sleep(0.5)
        for task in readers:
            task.cancel()
        for _, writer in streams:
            writer.close()
        while await self.metric("lockstep_requests_running"):
            await asyncio.sleep(0.1)
        return (now[0] - tokens) / (now[1] - seconds)

    async def progress(self):
        return await self.metric("lockstep_generated_tokens_total"), sum(
            self.router.cpu_times()[:2]
        )

    async def metric(self, name):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(b"GET /metrics HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n\r\n")
        text = (await reader.read()).decode()
        writer.close()
        return float(text.split(f"\n{name} ")[1].split()[0])


async def discard(reader):
    while await reader.read(1 << 16):
        pass


def router_settings(model):
    settings = make_settings(page_size=32, num_pages=200_000, batch=CLIENTS, prefill=100_000)
    for field in Limits.DESCRIPTOR.fields:
        limit = getattr(settings.limits, field.name)
        limit.value = limit.value or 1 << 20
    settings.model.path, settings.model.vocab_size = str(model), TINY["vocab_size"]
    settings.hostname = "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as free:
        settings.grpc_port = free.getsockname()[1]
    return settings


async def main(folder):
    shard, address = grpc.aio.server(), f"unix:{folder}/shard"
    add_ShardServicer_to_server(InstantShard(), shard)
    shard.add_insecure_port(address)
    ours, theirs = socket.socketpair()
    listener = socket.create_server(("127.0.0.1", 0))
    command, fd = [sys.executable, "-m", "lockstep_router"], listener.fileno()
    router = subprocess.Popen(command, stdin=theirs, pass_fds=[fd])
    theirs.close()
    try:
        await shard.start()
        channel, settings = Channel(ours.detach()), router_settings(build_checkpoint(folder))
        channel.send(ToRouter(start=RouterStart(settings=settings, http_socket_fd=fd)))
        channel.send(ToRouter(group_up=GroupUp(addresses=[address])))
        message = await asyncio.to_thread(channel.receive, FromRouter)
        assert message.HasField("ready"), message
        bench = Bench(listener.getsockname()[1], psutil.Process(router.pid))
        # The cache only grows, so its turn comes before the contexts fill it.
        for tenfold in (None, "queued", "cached_pages", "context"):
            case = {name: size * (10 if name == tenfold else 1) for name, size in USUAL.items()}
            print(f"{case}: {await bench.measure(**case):,.0f} tokens a CPU second", flush=True)
    finally:
        router.kill()
        await shard.stop(None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        asyncio.run(main(Path(folder)))
