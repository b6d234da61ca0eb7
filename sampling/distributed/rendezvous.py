"""How the ranks that torchrun has started find each other."""

import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

_POLL_SECONDS = 0.02


def choose_interface(one_host: bool) -> None:
    """Tells gloo which network interface to listen on.

    By itself it would use the address of the host's name, which on many systems no other host can reach.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    loopback = socket.if_indextoname(1)
    if one_host:  # It has no reason to listen on the network.
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    elif master := os.environ.get("MASTER_ADDR"):
        family, socket_type, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket_type) as probe:
            probe.connect(address)  # This sends nothing. It only asks for the route.
            local_address = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if name != loopback and local_address in (entry.address for entry in addresses):
                os.environ["GLOO_SOCKET_IFNAME"] = name


def meet_other_ranks(timeout: timedelta) -> dict[str, Any]:
    """Returns the store, rank and size for `init_process_group`, under a prefix that no earlier launch used.

    torchrun keeps its store through restarts, where gloo would find the addresses of dead ranks. Its count of restarts
    can differ between hosts, so rank 0 draws the prefix. Another rank trusts it only once rank 0 has echoed its token.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    token = secrets.token_hex(8)
    deadline = time.monotonic() + timeout.total_seconds()
    if rank == 0:
        prefix = f"ugnn/{token}"
        store.set("ugnn/launch", prefix)
        store.set(f"{prefix}/echo", b" ".join(store.get(f"{prefix}/{other}") for other in range(1, size)))
    while rank != 0:
        prefix = store.get("ugnn/launch").decode()
        store.set(f"{prefix}/{rank}", token)
        if store.check([f"{prefix}/echo"]) and token.encode() in store.get(f"{prefix}/echo"):
            break
        if time.monotonic() > deadline:
            raise ConnectionError("rank 0 has not joined the job")
        time.sleep(_POLL_SECONDS)
    return {"store": dist.PrefixStore(prefix, store), "rank": rank, "world_size": size}
