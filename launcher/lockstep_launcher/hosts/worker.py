"""A launcher on any host but the first. It runs shards for the leader, and decides nothing."""

import contextlib
import logging
import math
import queue
import shutil
import signal
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from lockstep_launcher import settings as s
from lockstep_launcher.children import Child, Inbox, Report
from lockstep_launcher.choices import Choices
from lockstep_launcher.errors import LaunchError
from lockstep_launcher.group import start_shards
from lockstep_launcher.hosts.link import Heard, Link, WrongSecret, interface_of
from lockstep_launcher.plan import Plan
from lockstep_launcher.ports import address
from lockstep_launcher.supervisor import LAST_WORDS_SECONDS, TICK_SECONDS, stop_signals
from lockstep_proto.control_pb2 import FromShard
from lockstep_proto.hosts_pb2 import FromWorker, Hello, ShardReport, StartShards, ToWorker
from lockstep_proto.settings_pb2 import Settings

log = logging.getLogger(__name__)

CONNECT_SECONDS = 2
RETRY_SECONDS = 0.5


class Worker:
    def __init__(
        self, choices: Choices, plan: Plan, own: Settings, terms: Mapping[str, str], folder: Path
    ) -> None:
        """`own` are the settings as this host worked them out."""
        self._choices = choices
        self._placement = plan.placement
        self._own = own
        self._folder = folder / "shards"
        self._hello = Hello(
            host_rank=choices[s.HOST_RANK], terms=terms, most_pages=plan.budget.most_pages
        )
        self._inbox: Inbox = queue.SimpleQueue()
        self._link: Link | None = None
        self._epoch = 0
        self._shards: list[Child] = []
        self._last_trouble = ""
        # Set by SIGTERM.
        self._deadline = math.inf

    def run(self) -> int:
        """Outlives the leader, since another may take its place."""
        for number in stop_signals():
            signal.signal(number, lambda number, _: self._inbox.put(signal.Signals(number)))
        try:
            while self._deadline == math.inf or (self._link and time.monotonic() < self._deadline):
                self._link = self._link or self._connect()
                with contextlib.suppress(queue.Empty):
                    pause = TICK_SECONDS if self._link else RETRY_SECONDS
                    self._handle(self._inbox.get(timeout=pause))
            return 0
        finally:
            self._stop()

    def _connect(self) -> Link | None:
        leader = self._choices[s.LEADER_ADDRESS], self._choices[s.GROUP_PORT]
        try:
            connected = socket.create_connection(leader, CONNECT_SECONDS)
            link = Link(connected, self._choices[s.GROUP_SECRET], is_leader=False)
        except WrongSecret:
            raise LaunchError(
                f"What listens on {address(*leader)} has another {s.GROUP_SECRET.flag}, or is no "
                "Lockstep leader."
            ) from None
        except OSError as error:
            if str(error) != self._last_trouble:
                log.info("Waiting for the leader at %s: %s.", address(*leader), error)
            self._last_trouble = str(error)
            return None
        self._last_trouble = ""
        log.info("Reached the leader at %s.", address(*leader))
        link.listen(ToWorker, self._inbox, self._choices[s.FREEZE_TIMEOUT])
        link.send(FromWorker(hello=self._hello))
        return link

    def _handle(self, event: object) -> None:
        if isinstance(event, signal.Signals):
            self._on_signal(event)
        elif isinstance(event, Heard):
            self._obey(event.link, cast(ToWorker | None, event.message))
        elif isinstance(event, Report) and event.child in self._shards and self._link:
            rank = self._placement.first_rank + self._shards.index(event.child)
            report = ShardReport(epoch=self._epoch, rank=rank)
            if event.message is None:
                report.exit = event.child.describe_exit()
            else:
                report.said.CopyFrom(cast(FromShard, event.message))
            self._link.send(FromWorker(report=report))

    def _on_signal(self, number: signal.Signals) -> None:
        """When all hosts are told to stop at once, the leader's drain still needs these shards."""
        grace = self._choices[s.GRACEFUL_TERMINATION_TIMEOUT] + LAST_WORDS_SECONDS
        if number == signal.SIGINT or not self._shards:
            log.info("Stopping on %s.", number.name)
            grace = 0
        elif self._deadline == math.inf:
            log.info("Stopping on %s once the leader has, or in %g s.", number.name, grace)
        self._deadline = min(self._deadline, time.monotonic() + grace)

    def _obey(self, link: Link, message: ToWorker | None) -> None:
        self._stop()
        if message is None:
            log.warning("The leader is gone: %s.", link.loss)
            self._link = None
        elif message.refusal:
            raise LaunchError(message.refusal)
        elif message.HasField("start"):
            self._start(link, message.start)

    def _start(self, link: Link, start: StartShards) -> None:
        template, own = start.template, self._own
        settings = template.settings
        settings.model.path = own.model.path
        if settings.HasField("draft_model"):
            settings.draft_model.path = own.draft_model.path
        settings.devices.count, settings.devices.driver = own.devices.count, own.devices.driver
        settings.cpu_kernels = own.cpu_kernels
        settings.log_level, settings.json_output = own.log_level, own.json_output
        template.network.store_host = link.there
        template.network.interface = interface_of(link.here)
        template.address = address(link.here, 0)
        self._epoch = start.epoch
        log.info("Starting this host's shards, in epoch %d.", start.epoch)
        self._shards.extend(start_shards(template, self._placement, self._folder, self._inbox))

    def _stop(self) -> None:
        Child.kill_all(self._shards)
        self._shards = []
        shutil.rmtree(self._folder, ignore_errors=True)
