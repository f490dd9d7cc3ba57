"""The supervisors of one job keep each other informed, through host 0, on the port after torch's.

A frozen host hangs a collective for good, and a dead one shows only as "Connection reset". Here either has a name.
"""

import contextlib
import dataclasses
import ipaddress
import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wellcar.base import console
from wellcar.base.errors import JobError, UserError
from wellcar.job.job import Cluster
from wellcar.settings.schema import LaunchSettings
from wellcar.supervisor.outcome import Outcome

_INTERVAL = 0.1
_LONGEST_LINE = 1 << 22


@dataclass(frozen=True)
class HostStatus:
    """One supervisor's state."""

    stage: int = 0
    signature: str = ""
    idle: float = 0
    """Seconds since one of its workers made progress."""
    stop: int = 0
    code: int | None = None
    message: str = ""
    lost: bool = False


class Hosts:
    def __init__(self, cluster: Cluster, settings: LaunchSettings) -> None:
        self.cluster, self.settings = cluster, settings
        self._statuses: dict[int, HostStatus] = {cluster.index: HostStatus()}
        self._links: list[threading.Thread] = []
        self._began = time.monotonic()
        self._problem = "it has not connected"
        self.own_address = self.master_address = "127.0.0.1"
        if cluster.size == 1:
            return
        if cluster.is_main:
            threading.Thread(target=self._accept, args=(self._listen(),), daemon=True).start()
        else:
            self._start(self._follow)

    def tell(self, **changes: Any) -> None:
        self._statuses[self.cluster.index] = dataclasses.replace(self._statuses[self.cluster.index], **changes)

    @property
    def others(self) -> dict[int, HostStatus]:
        return {index: status for index, status in dict(self._statuses).items() if index != self.cluster.index}

    def stop(self) -> int:
        return max((status.stop for status in self.others.values()), default=0)

    def failure(self) -> Outcome | None:
        """The first thing that went wrong on another host."""
        statuses = {
            index: status for index, status in self.others.items() if status.lost or (status.code and not status.stop)
        }
        if not statuses:
            return None
        index = min(statuses, key=lambda index: (statuses[index].message.startswith("Lost a peer"), index))
        status, name = statuses[index], self.cluster.name(index)
        if status.lost:
            return Outcome(
                1, f"Lost a peer: {name} {status.message}. Start the job again to go on from its checkpoint."
            )
        return Outcome(2 if status.code == 2 else 1, f"Lost a peer: {name} failed. {status.message}")

    def gather(self, signature: str) -> Outcome | None:
        """Wait until every host has come this far with the same job, or one has stopped. Returns one's failure."""
        stage = self._statuses[self.cluster.index].stage + 1
        self.tell(stage=stage, signature=signature)
        mention = time.monotonic() + 10
        while True:
            statuses = dict(self._statuses)
            behind = [
                index for index in range(self.cluster.size) if index not in statuses or statuses[index].stage < stage
            ]
            for index, status in statuses.items():
                if status.stage == stage and status.signature != signature:
                    raise UserError(
                        f"{self.cluster.name(index)} was given another job ({status.signature}) than this host "
                        f"({signature}). Give every host the same settings, code, data and number of GPUs."
                    )
            if not behind or self.stop():
                return None
            if failure := self.failure():
                return failure
            absent = [index for index in behind if index not in statuses]
            if absent and time.monotonic() - self._began > self.settings.join_timeout:
                raise JobError(
                    f"Lost a peer: {self.cluster.name(absent[0])} did not join within "
                    f"{self.settings.join_timeout:g} s: {self._problem}. Check that it runs, and that every host can "
                    f"reach {self.cluster.address} on ports {self.cluster.port} and {self.cluster.port + 1}."
                )
            if time.monotonic() > mention:
                mention += 60
                console.write(f"Waiting for {', '.join(map(self.cluster.name, behind))}.")
            time.sleep(_INTERVAL / 2)

    def leave(self, keep_waiting: Callable[[], bool]) -> None:
        """Host 0 goes first: a platform may end every host when one exits, and host 0 has the outputs to finish."""
        if self.cluster.is_main:
            until = time.monotonic() + 3
            while time.monotonic() < until and keep_waiting() and self.some_run():
                time.sleep(_INTERVAL / 2)
            time.sleep(3 * _INTERVAL if self._links else 0)
        while not self.cluster.is_main and 0 in self._statuses and self._links[0].is_alive() and keep_waiting():
            time.sleep(_INTERVAL / 2)

    def some_run(self) -> bool:
        return any(status.code is None and not status.lost for status in self.others.values())

    def _start(self, target: Callable[..., None], *args: Any) -> None:
        self._links.append(threading.Thread(target=target, args=args, daemon=True))
        self._links[-1].start()

    def _listen(self) -> socket.socket:
        address, port = self.cluster.address, self.cluster.port + 1
        try:
            loopback = ipaddress.ip_address(address).is_loopback
        except ValueError:
            loopback = address == "localhost"
        try:
            return socket.create_server((address if loopback else "", port), backlog=self.cluster.size)
        except OSError as error:
            raise UserError(f"Cannot listen on port {port}: {error.strerror}. Set master_port to a free one.") from None

    def _accept(self, server: socket.socket) -> None:
        while True:
            self._start(self._lead, server.accept()[0])

    def _lead(self, link: socket.socket) -> None:
        index = None
        link.settimeout(self.settings.peer_timeout)
        try:
            with link, link.makefile("rb") as lines:
                while True:
                    sender, fields = json.loads(lines.readline(_LONGEST_LINE))
                    if not 0 < sender < self.cluster.size:
                        return
                    if not ipaddress.ip_address(own := link.getsockname()[0]).is_loopback:
                        self.own_address = self.master_address = own
                    self._statuses[sender], index = (
                        HostStatus(**fields),
                        sender,
                    )  # Last, since this lets `gather` return.
                    _send(link, [(member, vars(status)) for member, status in dict(self._statuses).items()])
        except (OSError, ValueError, TypeError) as error:
            if index is not None:
                self._lose(index, error)

    def _follow(self) -> None:
        link, index = self._connect(), self.cluster.index
        self.own_address, self.master_address = link.getsockname()[0], link.getpeername()[0]
        link.settimeout(self.settings.peer_timeout)
        try:
            with link, link.makefile("rb") as lines:
                while True:
                    _send(link, (index, vars(self._statuses[index])))
                    for member, fields in json.loads(lines.readline(_LONGEST_LINE)):
                        if member != index:
                            self._statuses[member] = HostStatus(**fields)
                    time.sleep(_INTERVAL)
        except (OSError, ValueError, TypeError) as error:
            self._lose(0, error)

    def _connect(self) -> socket.socket:
        """On SageMaker a peer's name can take minutes to resolve."""
        while True:
            try:
                return socket.create_connection((self.cluster.address, self.cluster.port + 1), timeout=10)
            except OSError as error:
                self._problem = str(error.strerror or error)
                time.sleep(0.25)

    def _lose(self, index: int, error: Exception) -> None:
        status = self._statuses.get(index, HostStatus())
        silent = isinstance(error, TimeoutError)
        if status.code is None:
            how = f"has not answered for {self.settings.peer_timeout:g} s" if silent else "has gone without a word"
            self._statuses[index] = dataclasses.replace(status, lost=True, message=how)


def _send(link: socket.socket, value: Any) -> None:
    with contextlib.suppress(BrokenPipeError):  # The read that follows finds out what became of the peer.
        link.sendall(json.dumps(value).encode() + b"\n")
