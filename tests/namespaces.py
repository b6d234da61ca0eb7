"""Two hosts made of network namespaces, joined by one cable and to nothing else. They end with this process."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

_HOLD = ["sh", "-c", "echo ready && exec cat"]


class Host:
    def __init__(self, pid, address):
        self.pid, self.address = pid, address

    def running(self, *command):
        return ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials", *map(str, command)]

    def ip(self, words):
        subprocess.run(self.running("ip", *words.split()), check=True, capture_output=True)

    def plug(self, plugged):
        """With its cable out, a host's connections stay open and silent."""
        self.ip(f"link set eth0 {'up' if plugged else 'down'}")


@contextmanager
def two_hosts():
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        pytest.skip(f"network namespaces need the program {missing[0]}")
    with ExitStack() as held:

        def hold(command, address):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            holder = held.enter_context(subprocess.Popen([*command, *_HOLD], text=True, **pipes))
            if not holder.stdout.readline():
                pytest.skip(f"network namespaces are not allowed here: {holder.stderr.read().strip()}")
            return Host(holder.pid, address)

        first = hold(["unshare", "--map-root-user", "--net"], "10.0.0.1")
        second = hold(first.running("unshare", "--net"), "10.0.0.2")
        try:
            first.ip(f"link add eth0 type veth peer name eth0 netns {second.pid}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"veth is not allowed here: {error.stderr.decode().strip()}")
        for host in (first, second):
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip("link set lo up")
            host.plug(True)
        yield first, second
