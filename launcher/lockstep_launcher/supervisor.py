"""Runs the router and the shards until they have drained or cannot go on. See control.proto."""

import contextlib
import logging
import math
import queue
import signal
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

from lockstep_launcher.children import Child, Inbox, Report
from lockstep_launcher.errors import LaunchError
from lockstep_launcher.group import Group
from lockstep_launcher.hosts.leader import Workers
from lockstep_launcher.hosts.link import Heard
from lockstep_launcher.placement import Placement
from lockstep_launcher.watchdog import AwakeClock, RestartPolicy
from lockstep_proto.control_pb2 import (
    Drain,
    FromRouter,
    FromShard,
    GroupDown,
    GroupUp,
    RouterReady,
    RouterStart,
    ShardReady,
    ToRouter,
)
from lockstep_proto.settings_pb2 import Settings

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# For the router to send its last errors and exit, when its time is up.
LAST_WORDS_SECONDS = 3
# Wrappers such as timeout(1) deliver one Ctrl-C twice: to the process, and to its group.
ECHO_SECONDS = 0.25
INTERRUPTED = 128 + signal.SIGINT


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


class Supervisor:
    """All of it runs on the main thread, one event from the inbox at a time."""

    def __init__(
        self,
        settings: Settings,
        placement: Placement,
        freeze_timeout: float,
        load_timeout: float | None,
        folder: Path,
        resize: Callable[[int], Settings],
        announce: Callable[[Mapping[int, ShardReady], str], bool],
        workers: Workers | None = None,
    ) -> None:
        """`resize` gives the settings for a pool of the pages that the shards measured.

        `announce` is given the shards' reports and the fingerprint when first ready, and returns
        whether to go on and serve.
        """
        self._resize = resize
        self._workers = workers
        # The hosts that the log last said it was waiting for.
        self._awaited: list[int] = []
        self._settings = settings
        self._placement = placement
        self._freeze_timeout = freeze_timeout
        self._load_timeout = load_timeout or math.inf
        self._folder = folder
        self._announce = announce
        self._inbox: Inbox = queue.SimpleQueue()
        self._clock = AwakeClock(time.monotonic())
        self._policy = RestartPolicy()
        self._group = Group(0, folder, settings.num_shard)
        self._has_served = False
        self._draining_since: float | None = None
        # Set once the server cannot go on.
        self._fatal: str | None = None
        # By when the router must have exited.
        self._deadline = math.inf

    def run(self, http: socket.socket, grpc: socket.socket) -> int:
        """Returns the exit status, or raises a LaunchError. Either way, no child is left."""
        for number in stop_signals():
            signal.signal(number, lambda number, _: self._inbox.put(signal.Signals(number)))
        self._router = self._start_router(http, grpc)
        try:
            if self._workers:
                self._workers.admit(self._inbox)
            self._start_group()
            while (status := self._turn()) is None:
                pass
            return status
        finally:
            Child.kill_all([self._router])
            self._group.stop()

    def _start_router(self, http: socket.socket, grpc: socket.socket) -> Child:
        # Our copies close first: the router frees the gRPC port by closing its own.
        with http, grpc:
            fds = http.fileno(), grpc.fileno()
            router = Child(["lockstep_router"], FromRouter, self._inbox, fds)
        start = RouterStart(settings=self._settings, http_socket_fd=fds[0], grpc_socket_fd=fds[1])
        router.send(ToRouter(start=start))
        return router

    def _turn(self) -> int | None:
        """Returns the exit status once there is one."""
        event = None
        with contextlib.suppress(queue.Empty):
            event = self._inbox.get(timeout=TICK_SECONDS)
        self._clock.advance(time.monotonic())
        if isinstance(event, signal.Signals):
            return self._on_signal(event)
        if isinstance(event, Report) and event.child is self._router:
            if event.message is None:
                return self._on_router_exit()
            self._on_router_message(cast(FromRouter, event.message))
        elif isinstance(event, Report) and event.child in self._group.shards:
            self._on_shard_report(event)
        elif isinstance(event, Heard) and self._workers:
            for report in self._workers.hear(event):
                self._on_shard_report(report)
        if time.monotonic() > self._deadline:
            raise LaunchError(self._fatal or "The router did not drain in time, and was killed.")
        if not self._fatal and self._inbox.empty():
            self._check_group()
        return None

    def _on_signal(self, number: signal.Signals) -> int | None:
        if not self._has_served:
            log.info("Stopping on %s.", number.name)
            return 0
        if self._draining_since is None:
            grace = self._settings.graceful_termination_seconds
            log.info("Draining on %s, for at most %g s. Ctrl-C stops at once.", number.name, grace)
            self._draining_since = self._clock.now
            self._router.send(ToRouter(drain=Drain()))
            self._expect_router_exit(grace)
        elif number == signal.SIGINT and self._clock.now - self._draining_since > ECHO_SECONDS:
            log.warning("Stopping at once.")
            return INTERRUPTED
        return None

    def _on_router_exit(self) -> int:
        if self._draining_since is not None and self._router.status == 0 and not self._fatal:
            log.info("Drained.")
            return 0
        raise LaunchError(self._fatal or f"The router {self._router.describe_exit()}.")

    def _on_router_message(self, message: FromRouter) -> None:
        if message.HasField("failure"):
            self._fatal = self._fatal or f"The router stopped: {message.failure}"
            self._expect_router_exit(0)
        elif message.HasField("ready") and message.ready.epoch == self._group.epoch:
            self._on_ready(message.ready)
        elif message.HasField("restart") and message.restart.epoch == self._group.epoch:
            self._group.complain(message.restart.cause, self._clock.now)

    def _on_ready(self, ready: RouterReady) -> None:
        self._group.serving_since = self._clock.now
        if self._has_served:
            log.info("Serving again, in epoch %d.", ready.epoch)
        elif not self._announce(self._group.ready, ready.fingerprint):
            self._inbox.put(signal.SIGTERM)
        self._has_served = True

    def _on_shard_report(self, report: Report) -> None:
        group, was_up = self._group, self._group.is_up
        group.hear(report.child, cast(FromShard | None, report.message), self._clock.now)
        if group.is_up and not was_up:
            up = GroupUp(epoch=group.epoch, addresses=group.addresses, token=group.token)
            if self._settings.devices.least_pages:
                self._settings = self._resize(group.ready[0].num_pages)
                up.settings.CopyFrom(self._settings)
            self._router.send(ToRouter(group_up=up))

    def _check_group(self) -> None:
        group, now = self._group, self._clock.now
        if not self._has_served and now > self._load_timeout:
            raise LaunchError(
                f"The server was not ready within the {self._load_timeout:g} seconds that "
                "--load-timeout (LMI's model_loading_timeout) allows."
                + "".join(f" Host {rank} has not joined." for rank in self._awaited)
            )
        if not group.has_started:
            self._start_group()
        if (cause := group.failure(self._freeze_timeout, now)) is None:
            return
        cause = cause.rstrip(".")
        if self._workers and self._workers.lost_a_host:
            self._restart(cause)
            return
        if not self._has_served:
            raise LaunchError(f"The server could not start: {cause}.")
        served = None if group.serving_since is None else now - group.serving_since
        if objection := self._policy.objection(served):
            self._fatal = f"Giving up, because {objection}. The last cause: {cause}."
            self._router.send(ToRouter(give_up=self._fatal))
            self._expect_router_exit(0)
        else:
            self._restart(cause)

    def _restart(self, cause: str) -> None:
        old = self._group
        log.error("Restarting the shards, because %s.", cause)
        self._router.send(ToRouter(group_down=GroupDown(epoch=old.epoch, cause=cause)))
        old.stop()
        if self._workers:
            self._workers.stop()
        self._group = Group(old.epoch + 1, self._folder, self._settings.num_shard)
        self._start_group()

    def _start_group(self) -> None:
        """Does nothing while a host is missing. Waiting for one is no failed restart."""
        awaited, self._awaited = self._awaited, self._workers.missing if self._workers else []
        if self._awaited:
            if self._awaited != awaited:
                log.info("Waiting for host %s.", ", ".join(map(str, self._awaited)))
            return
        now = self._clock.now
        try:
            self._group.start(self._settings, self._placement, self._inbox, self._workers, now)
        except (OSError, LaunchError) as error:
            self._group.complain(f"a shard could not be started: {error}", now)

    def _expect_router_exit(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds + LAST_WORDS_SECONDS)
