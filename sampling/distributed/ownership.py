"""Which host owns which parts."""

from partition.errors import DataError
from partition.store.manifest import part_folder


def assign_parts(num_parts: int, present: list[list[int]]) -> list[int]:
    """Returns each part's host, given the parts that each host's copy of the store has.

    Hosts take equal ranges of parts in order. Where their copies do not allow that, each part goes to the host
    that has it and owns the fewest so far: under elastic rendezvous no one knows the hosts' order beforehand.
    """
    held = [set(copy) for copy in present]
    owners = [part * len(held) // num_parts for part in range(num_parts)]
    if all(part in held[host] for part, host in enumerate(owners)):
        return owners
    holders = [[host for host, copy in enumerate(held) if part in copy] for part in range(num_parts)]
    loads = [0] * len(held)
    for part in sorted(range(num_parts), key=lambda part: len(holders[part])):
        if not holders[part]:
            where = " on every host" if len(held) > 1 else ""
            raise DataError(f"the store is incomplete: {part_folder(part)} is missing{where}")
        owners[part] = min(holders[part], key=loads.__getitem__)
        loads[owners[part]] += 1
    return owners
