"""How many shards there are, and the cores of each."""

import logging
from dataclasses import dataclass

from lockstep_launcher.choices import Choices
from lockstep_launcher.errors import LaunchError
from lockstep_launcher.host import Host
from lockstep_launcher.settings import NUM_SHARD, NUM_THREADS, SHARDED
from lockstep_launcher.units import count

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    num_threads: int
    # By rank. Empty for a shard that is not pinned.
    cores: list[list[int]]
    # There are more threads than cores, so a thread that waits must sleep and never spin.
    shared: bool


def choose_num_shard(choices: Choices, host: Host, num_heads: int) -> int:
    options = [(num_heads, "the number of attention heads")]
    if host.gpus:
        options.insert(0, (host.gpus, "the number of visible GPUs"))
    else:
        options.insert(0, (len({core.node for core in host.cores}), "the number of NUMA nodes"))
    if not host.device_memory:
        options.append((host.usable_cores, "the number of usable cores"))
    wanted, origin = min(options, key=lambda pair: pair[0])
    if choices[SHARDED] is False or (choices[SHARDED] and wanted == 1):
        wanted, origin = 1 + bool(choices[SHARDED]), choices.origin(SHARDED)
    num_shard = choices.fill(NUM_SHARD, wanted, origin)
    if choices[SHARDED] and num_shard == 1:
        raise LaunchError(f"{choices.describe(SHARDED)}, but {choices.describe(NUM_SHARD)}.")
    _check_devices(choices, host, num_shard)
    return num_shard


def _check_devices(choices: Choices, host: Host, num_shard: int) -> None:
    devices = count(host.gpus, "GPU")
    if host.device_memory and num_shard > host.gpus:
        raise LaunchError(f"{choices.describe(NUM_SHARD)}, but each needs one of the {devices}.")
    if host.gpus and not host.device_memory:
        log.warning(
            "Found %s, but Lockstep has only a CPU back end. The model will run on the CPU.",
            devices,
        )
    if num_shard < host.gpus:
        log.warning(
            "%s, which leaves %d of the %s unused. Raise it, or run more servers.",
            choices.describe(NUM_SHARD),
            host.gpus - num_shard,
            devices,
        )


def place(choices: Choices, host: Host, num_shard: int) -> Placement:
    if host.device_memory:
        return Placement(choices.fill(NUM_THREADS, 1), [[] for _ in range(num_shard)], shared=False)
    usable = host.usable_cores
    under_quota = usable < len(host.cores)
    source = "the container's CPU quota" if under_quota else "this process's CPU affinity"
    origin = f"an equal share of the {count(usable, 'core')} in {source}"
    num_threads = choices.fill(NUM_THREADS, max(1, usable // num_shard), origin)
    shared = num_shard * num_threads > usable
    if shared:
        log.warning(
            "%s of %s will share the %s in %s. Lower %s or %s for more speed.",
            count(num_shard, "shard"),
            count(num_threads, "thread"),
            count(usable, "core"),
            source,
            NUM_SHARD.flag,
            NUM_THREADS.flag,
        )
    # Under a quota the cores belong to every container on the host, and any of them may be busy.
    if shared or under_quota or not host.can_pin:
        return Placement(num_threads, [[] for _ in range(num_shard)], shared)
    return Placement(num_threads, _deal(host, num_shard, num_threads), shared)


def _deal(host: Host, num_shard: int, num_threads: int) -> list[list[int]]:
    """Cuts the sorted cores into equal runs, whose edges are those of equal NUMA nodes."""
    physical = [core for core in host.cores if not core.is_hyperthread]
    cores = physical if len(physical) >= num_shard * num_threads else host.cores
    dealt = []
    for rank in range(num_shard):
        run = cores[len(cores) * rank // num_shard : len(cores) * (rank + 1) // num_shard]
        run.sort(key=lambda core: core.is_hyperthread)
        dealt.append([core.id for core in run[:num_threads]])
    return dealt
