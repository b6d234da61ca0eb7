"""How the ranks that torchrun has started find each other."""

import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.02


def meeting(timeout: timedelta) -> dict[str, Any]:
    """The store, rank and size for `init_process_group`, under a prefix that no earlier launch has used.

    torchrun keeps its store through restarts, where gloo would find the addresses of dead ranks. Its count of restarts
    can differ between hosts, so rank 0 draws the prefix. Another rank trusts it only once rank 0 has echoed its word.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    word, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    if rank == 0:
        store.set("ugnn/launch", prefix := f"ugnn/{word}")
        store.set(f"{prefix}/heard", b" ".join(store.get(f"{prefix}/{other}") for other in range(1, size)))
    while rank:
        prefix = store.get("ugnn/launch").decode()
        store.set(f"{prefix}/{rank}", word)
        if store.check([f"{prefix}/heard"]) and word.encode() in store.get(f"{prefix}/heard"):
            break
        if time.monotonic() > deadline:
            raise ConnectionError("rank 0 has not joined the job")
        time.sleep(_POLL_SECONDS)
    return {"store": dist.PrefixStore(prefix, store), "rank": rank, "world_size": size}
