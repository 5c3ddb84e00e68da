"""Two network namespaces, joined by a link whose rate can be limited. It needs root and iproute2."""

import os
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

_DEVICE = "wire"


class Link(NamedTuple):
    ends: tuple[str, str]
    """The names of the namespaces."""

    def enter(self, end: int) -> None:
        """Move this thread, and those that it starts, to one end. Sockets that are already open stay where they are."""
        with Path("/run/netns", self.ends[end]).open() as namespace:
            os.setns(namespace, os.CLONE_NEWNET)
        os.environ["GLOO_SOCKET_IFNAME"] = _DEVICE

    def limit(self, bytes_per_second: float) -> None:
        """Limit each direction. The queue is long, so that no packet is dropped."""
        for end in self.ends:
            shape = f"rate {8 * bytes_per_second:.0f}bit burst 128kb limit 64mb"
            _run(f"tc -n {end} qdisc replace dev {_DEVICE} root tbf {shape}")

    def switch(self, *, on: bool) -> None:
        _run(f"ip -n {self.ends[0]} link set {_DEVICE} {'up' if on else 'down'}")

    def bytes_sent(self) -> int:
        """Sum over both directions, with the packets' headers."""
        counter = f"/sys/class/net/{_DEVICE}/statistics/tx_bytes"
        return sum(int(_run(f"ip netns exec {end} cat {counter}")) for end in self.ends)


@contextmanager
def link() -> Iterator[Link]:
    first, second = (f"dit-{uuid.uuid4().hex[:8]}" for _ in range(2))
    with ExitStack() as made:
        for end in (first, second):
            _run(f"ip netns add {end}")
            made.callback(_run, f"ip netns delete {end}")
        _run(f"ip link add {_DEVICE} netns {first} type veth peer name {_DEVICE} netns {second}")
        for number, end in enumerate((first, second), start=1):
            _run(f"ip -n {end} address add 192.0.2.{number}/24 dev {_DEVICE}")
            for device in ("lo", _DEVICE):
                _run(f"ip -n {end} link set {device} up")
        yield Link((first, second))


def _run(command: str) -> str:
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True, env=path).stdout
