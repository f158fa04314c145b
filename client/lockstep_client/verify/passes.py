"""The three ways in which a job is sent.

A prefix cache would answer the second pass from what the first computed, so every request of the
first two has a cache salt of its own. The third repeats the second's salts, since a cache can be
the fault too.
"""

import secrets
from dataclasses import dataclass, field, replace
from functools import partial

from rich.progress import Progress

from lockstep_client.load.sender import Sender
from lockstep_client.load.target import Reply
from lockstep_client.verify.files import Job


@dataclass
class Pass:
    name: str
    clients: int
    # The index in the job of each request that is sent, with its cache salt.
    sends: list[tuple[int, str]]
    # Whether the server was meant to compute the prompts afresh.
    cold: bool = True
    replies: list[Reply] = field(default_factory=list)

    async def run(self, job: Job, sender: Sender, progress: Progress) -> None:
        requests = [replace(job.requests[index], cache_salt=salt) for index, salt in self.sends]
        bar = progress.add_task(self.name, total=sum(request.max_tokens for request in requests))
        sender = replace(sender, advance=partial(progress.advance, bar))
        self.replies = await sender.with_clients(requests, self.clients)

    def results(self) -> list[tuple[int, Reply]]:
        """By index in the job."""
        pairs = zip((index for index, _ in self.sends), self.replies, strict=True)
        return sorted(pairs, key=lambda pair: pair[0])


def plan(job: Job) -> list[Pass]:
    count = len(job.requests)
    # A short job is repeated, so that every client has something to send.
    loaded = [(slot % count, secrets.token_hex(16)) for slot in range(max(count, job.clients))]
    return [
        Pass("alone", 1, [(index, secrets.token_hex(16)) for index in range(count)]),
        Pass("under load", job.clients, loaded),
        # Backwards, so that each request meets other neighbours.
        Pass("under load, cached", job.clients, loaded[::-1], cold=False),
    ]
