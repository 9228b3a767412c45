#!/usr/bin/env python3
"""Measures symmetric memory beside Open MPI's one-sided calls, and fails if a target is missed.

usage: one_sided.py COLLECTIX. Run setup.sh first. The method is that of compare.py.
"""

import statistics
import sys

from compare import HERE, PEERS, Process, run

ROUNDS = 7
# The call, its transport and size, the peer's call, and the least speed-up.
CASES = [
    ("signal", "shm", 8, "signal", 1.0),
    ("signal", "tcp", 8, "signal", 1.0),
    ("put", "shm", 16 << 20, "memcpy", 0.9),
    ("put", "shm", 16 << 20, "put", 0),
    ("put", "tcp", 16 << 20, "put", 0),
    ("get", "tcp", 8, "get", 0),
]


def openmpi(op: str, transport: str, size: int) -> Process:
    launcher: list[object] = [
        PEERS / "openmpi/bin/mpiexec",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        2,
    ]
    program: list[object] = [PEERS / "one-sided", op, size]
    if transport == "shm":
        return [*launcher, *program], {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "OMPI_MCA_osc": "sm"}
    env = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_osc": "rdma", "OVER_TCP": "1"}
    return [HERE / "as-two-hosts", *launcher, *program], env


def collectix(op: str, transport: str, size: int) -> Process:
    return [sys.argv[1], "bench", op, "-n", 2, "--transport", transport, "--sizes", size, "--json"], {}


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    has_missed = False
    for op, transport, size, peer_op, target in CASES:
        field = [openmpi(peer_op, transport, size), collectix(op, transport, size)]
        rounds = [[run([contender])[size] for contender in field] for _ in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        peer = "memcpy" if peer_op == "memcpy" else "Open MPI"
        times = f"{peer} {theirs:.3f} µs, collectix {ours:.3f} µs"
        print(f"{op}, {size} bytes, {transport}: {times}, {theirs / ours:.2f}x")
        has_missed |= theirs / ours < target
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
