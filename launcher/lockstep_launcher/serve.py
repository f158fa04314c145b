"""`lockstep serve`, from start to end. The checks that take no time come before those that do."""

import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from lockstep_launcher import ports
from lockstep_launcher.children import socket_folder
from lockstep_launcher.errors import LaunchError
from lockstep_launcher.handover import to_message
from lockstep_launcher.host import read_host
from lockstep_launcher.models import fetch_weights, find_models
from lockstep_launcher.plan import check_speculation, make_plan
from lockstep_launcher.settings import FREEZE_TIMEOUT, LOG_LEVEL
from lockstep_launcher.sources import Choices, read_choices
from lockstep_launcher.summary import summary
from lockstep_launcher.supervisor import Supervisor, stop_signals
from lockstep_launcher.units import count
from lockstep_proto.control_pb2 import ShardReady
from lockstep_shard.config import ModelError

log = logging.getLogger("lockstep_launcher")

FAILED = 1
BAD_SETTINGS = 2


def main(argv: Sequence[str]) -> int:
    # Until there are children, there is nothing to drain: interrupt whatever is going on.
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    try:
        choices = read_choices(argv, os.environ)
        check_speculation(choices)
    except LaunchError as error:
        print(f"lockstep serve: {error}", file=sys.stderr)
        return BAD_SETTINGS
    _start_logging(choices)
    try:
        return _serve(choices)
    except (LaunchError, ModelError, OSError) as error:
        log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        return FAILED
    except KeyboardInterrupt:
        log.info("Stopped before the model was loaded.")
        return 0
    finally:
        # As Python exits it drops its handlers, and a late signal would replace the exit status.
        for number in stop_signals():
            signal.signal(number, signal.SIG_IGN)


def _start_logging(choices: Choices) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s launcher: %(message)s"))
    log.addHandler(handler)
    log.setLevel(choices[LOG_LEVEL].upper())
    for warning in choices.warnings:
        log.warning("%s", warning)


def _serve(choices: Choices) -> int:
    http, grpc = ports.listen(choices)
    with http, grpc, socket_folder() as folder:
        model, draft = find_models(choices)
        host = read_host(os.environ)
        plan = make_plan(choices, host, model.config, draft.config if draft else None)
        fetch_weights([model, draft] if draft else [model])
        settings = to_message(choices, plan, model, draft)

        def announce(shards: Mapping[int, ShardReady], fingerprint: str) -> None:
            print(summary(settings, plan, shards, fingerprint), end="", flush=True)

        log.info("Loading %s on %s.", model.id, count(settings.num_shard, "shard"))
        timeout = choices[FREEZE_TIMEOUT]
        return Supervisor(settings, plan.placement, timeout, Path(folder), announce).run(http, grpc)
