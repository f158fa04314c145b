"""What speculation gains where drafts are good, and what it costs where they cannot pay."""

import secrets
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from bench import measure
from bench.measure import ratios, spread
from bench.server import Server, lockstep
from lockstep_client.errors import LockstepError
from lockstep_client.load.target import Answer, Request

CHAT = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Write a short email asking my landlord to fix a leaking tap.",
    "What should I see on a weekend in Rome?",
)
# Sampled prose seldom repeats itself, and a small model seldom guesses it.
PROSE = "Write a strange poem about the number {}."
FULL_BATCH = 16
# Several servers are up at once, and none needs more.
SMALL_POOL = ("--max-batch-total-tokens", 8192)


async def speculation(model: str, draft: str, rounds: int, tokens: int) -> None:
    """The speed of one stream of chat with a draft model, against plain decoding."""
    requests = [Request([{"role": "user", "content": text}], tokens) for text in CHAT]
    await _compare(
        model, {"draft model": ("--draft-model", draft)}, {"chat": (requests, 1)}, rounds
    )


async def speculation_cost(model: str, draft: str, rounds: int, tokens: int) -> None:
    """The speed with speculation where it cannot help: sampled prose, alone and in a batch."""
    requests = [
        Request([{"role": "user", "content": PROSE.format(seed)}], tokens, 1.0, seed, True)
        for seed in range(FULL_BATCH)
    ]
    variants = {"n-grams": ("--speculate", "4"), "draft model": ("--draft-model", draft)}
    jobs = {"one stream": (requests[:2], 1), "full batch": (requests, FULL_BATCH)}
    await _compare(model, variants, jobs, rounds)


async def _compare(
    model: str,
    variants: dict[str, tuple[str, str]],
    jobs: dict[str, tuple[list[Request], int]],
    rounds: int,
) -> None:
    async with AsyncExitStack() as stack:
        servers = {}
        for name, flags in {"plain": (), **variants}.items():
            servers[name] = await stack.enter_async_context(lockstep(model, *SMALL_POOL, *flags))
            await measure.warm_up(servers[name].time)
        for title, job in jobs.items():
            before = {name: await servers[name].metrics() for name in variants}
            answers: list[list[Answer]] = []
            trials = {name: partial(_speed, each, *job, answers) for name, each in servers.items()}
            speeds = await measure.alternate(trials, rounds)
            if any(each != answers[0] for each in answers):
                raise LockstepError("The answers differ between the runs.")
            print(f"{title}, plain: {spread(speeds['plain'])} tokens a second")
            for name in variants:
                after = await servers[name].metrics()
                kept, drafted = (
                    after[key] - before[name][key]
                    for key in ("draft_tokens_accepted_total", "draft_tokens_total")
                )
                print(
                    f"{title}, {name}: {spread(speeds[name])} tokens a second, "
                    f"{spread(ratios(speeds[name], speeds['plain']), '.2f')} times plain; "
                    f"{kept:.0f} of {drafted:.0f} drafts kept"
                )


async def _speed(
    server: Server, requests: list[Request], clients: int, answers: list[list[Answer]]
) -> float:
    """Output tokens a second over the whole job, prefill included and never from the cache."""
    salted = [replace(request, cache_salt=secrets.token_hex(8)) for request in requests]
    replies = await server.send(salted, clients)
    answers.append([reply.answer for reply in replies])
    seconds = max(reply.ended for reply in replies) - replies[0].sent
    return sum(reply.output_tokens for reply in replies) / seconds
