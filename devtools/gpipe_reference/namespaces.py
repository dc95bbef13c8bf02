"""Two hosts on one machine: network namespaces that reach each other and nothing else."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpipe_reference.tools import run

NAMES = ("first", "second")
# From the range that is reserved for tests of networks.
ADDRESSES = ("198.18.0.1", "198.18.0.2")
NETWORK = "198.18.0.0/24"
UNSHARE = ["unshare", "--net", "--uts"]


def can_make_hosts() -> bool:
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        return False
    link = ["ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    return subprocess.run([*UNSHARE, *link], capture_output=True).returncode == 0


@dataclass
class Hosts:
    """Each lasts as long as the process that holds it."""

    holders: list[int]
    # Stands in for ssh to the second host.
    remote_shell: Path

    def on(self, host: int) -> list[str]:
        """What to put before a command."""
        return ["nsenter", f"--target={self.holders[host]}", "--net", "--uts"]

    def mpirun_flags(self, slots: int) -> list[str]:
        """For an mpirun on the first host."""
        return [
            *("--host", ",".join(f"{address}:{slots}" for address in ADDRESSES)),
            *("--map-by", f"ppr:{slots}:node:oversubscribe", "--bind-to", "none"),
            *("--prtemca", "plm_ssh_agent", str(self.remote_shell)),
            *("--mca", "btl_tcp_if_include", NETWORK),
        ]

    def cut_link(self) -> None:
        """Packets vanish, and neither end is told."""
        for host in range(2):
            other = ["ip", "neighbour", "replace", ADDRESSES[1 - host], "dev", "wire"]
            run(*self.on(host), *other, "lladdr", "02:00:00:00:00:01")


def end_inhabitants(holder: int) -> None:
    """Ends what was started in the holder's namespace, such as a daemon that a cut link strands."""
    namespace = os.readlink(f"/proc/{holder}/ns/net")
    assert namespace != os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "ns" / "net") == namespace:
                os.kill(int(process.name), signal.SIGKILL)


@contextmanager
def two_hosts(folder: Path) -> Iterator[Hosts]:
    with ExitStack() as stack:
        hosts = Hosts([], folder / "remote-shell")
        for name in NAMES:
            hold = f"echo {name} > /proc/sys/kernel/hostname && echo ready && exec cat"
            holder = subprocess.Popen(
                [*UNSHARE, "sh", "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            stack.enter_context(holder)
            assert holder.stdout is not None
            assert holder.stdout.readline() == b"ready\n"
            stack.callback(end_inhabitants, holder.pid)
            hosts.holders.append(holder.pid)

        pair = ["wire", "type", "veth", "peer", "name", "wire", "netns", hosts.holders[1]]
        run(*hosts.on(0), "ip", "link", "add", *pair)
        for host, address in enumerate(ADDRESSES):
            run(*hosts.on(host), "ip", "address", "add", f"{address}/24", "dev", "wire")
            for device in ["lo", "wire"]:
                run(*hosts.on(host), "ip", "link", "set", device, "up")
        hosts.remote_shell.write_text(
            f'#!/bin/sh\nshift\nexec {shlex.join(hosts.on(1))} sh -c "$*"\n'
        )
        hosts.remote_shell.chmod(0o755)
        yield hosts
