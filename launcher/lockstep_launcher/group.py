"""The shards of one epoch. They start together and fail together."""

import shutil
from pathlib import Path

from lockstep_launcher.children import Child, Inbox
from lockstep_launcher.placement import Placement
from lockstep_launcher.settings import FREEZE_TIMEOUT
from lockstep_launcher.watchdog import Watchdog
from lockstep_proto.control_pb2 import FromShard, ShardReady, ShardStart
from lockstep_proto.settings_pb2 import Settings

# When one rank dies, its peers and the router complain too, perhaps first. Hear them all out.
SETTLE_SECONDS = 0.2


class Group:
    def __init__(self, epoch: int, parent_folder: Path, num_shard: int, now: float) -> None:
        self.epoch = epoch
        self._folder = parent_folder / str(epoch)
        self.addresses = [f"unix:{self._folder}/{rank}" for rank in range(num_shard)]
        self.shards: list[Child] = []
        self.ready: dict[int, ShardReady] = {}
        # When the router began to serve with this group.
        self.serving_since: float | None = None
        self._watchdog = Watchdog(num_shard, now)
        # What the ranks said before they exited, earliest first.
        self._failures: dict[int, str] = {}
        self._first_trouble: tuple[float, str] | None = None

    @property
    def is_up(self) -> bool:
        return len(self.ready) == len(self.addresses)

    def start(self, settings: Settings, placement: Placement, inbox: Inbox) -> None:
        rendezvous = self._folder / "rendezvous"
        # The private folder is made again if a cleaner of old temporary files has removed it.
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        rendezvous.mkdir(parents=True)
        environments = placement.environments()
        for rank, address in enumerate(self.addresses):
            command = ["lockstep_shard", str(rank)]
            self.shards.append(Child(command, FromShard, inbox, env=environments[rank]))
            start = ShardStart(
                settings=settings,
                rank=rank,
                address=address,
                rendezvous_folder=str(rendezvous),
                num_threads=placement.num_threads,
                cores=placement.cores[rank],
                spin=not placement.shared,
            )
            self.shards[rank].send(start)

    def stop(self) -> None:
        Child.kill_all(self.shards)
        shutil.rmtree(self._folder, ignore_errors=True)

    def hear(self, shard: Child, message: FromShard | None, now: float) -> None:
        rank = self.shards.index(shard)
        if message is None:
            self.complain(f"rank {rank} {shard.describe_exit()}", now)
        elif message.HasField("heartbeat"):
            self._watchdog.hear(rank, message.heartbeat, now)
        elif message.HasField("ready"):
            self.ready[rank] = message.ready
        elif message.HasField("failure"):
            self._failures[rank] = f"rank {rank} failed: {message.failure}"
            self.complain(self._failures[rank], now)

    def complain(self, cause: str, now: float) -> None:
        self._first_trouble = self._first_trouble or (now, cause)

    def failure(self, freeze_timeout: float, now: float) -> str | None:
        """The cause, once the group has failed."""
        if self._first_trouble is None:
            # Loading a library holds Python's lock, and so the heartbeats, for seconds.
            least = 0 if self.is_up else FREEZE_TIMEOUT.default
            return self._watchdog.frozen(max(freeze_timeout, least), now)
        since, complaint = self._first_trouble
        if now - since < SETTLE_SECONDS:
            return None
        # A rank that ended without a word did not end because of another.
        for rank, shard in enumerate(self.shards):
            if shard.status and rank not in self._failures:
                return f"rank {rank} {shard.describe_exit()}"
        return next(iter(self._failures.values()), complaint)
