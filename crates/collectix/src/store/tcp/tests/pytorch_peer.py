"""PyTorch's end of the tests in pytorch.rs: `client PORT`, or `server`."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import DistStoreError, QueueEmptyError, TCPStore

HOST = "127.0.0.1"
LIMIT = timedelta(seconds=30)


def server():
    # Left to bind for itself, the store would listen on every interface.
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = TCPStore(HOST, port, is_master=True, timeout=LIMIT, master_listen_fd=listener.detach())
    store.set("from python", "hello")
    print(port, flush=True)
    sys.stdin.read()


def client(port):
    store, other = (TCPStore(HOST, int(port), timeout=LIMIT) for _ in range(2))
    assert store.get("from rust") == b"hello"
    store.set("from python", "hello")
    assert store.num_keys() == 2

    assert [store.add("count", 5), other.add("count", -7)] == [5, -2]
    assert store.get("count") == b"-2"

    assert store.compare_set("lock", "guess", "a") == b"guess"
    assert not store.check(["lock"])
    assert store.compare_set("lock", "", "a") == b"a"
    assert store.compare_set("lock", "guess", "b") == b"a"
    assert store.compare_set("lock", "a", "b") == b"b"
    assert store.check(["lock", "count"])
    assert [store.delete_key("lock"), store.delete_key("lock")] == [True, False]

    store.append("log", "a")
    store.append("log", "b")
    large = bytes(range(256)) * 4096
    store.multi_set(["empty", "large"], [b"", large])
    assert store.multi_get(["large", "log", "empty"]) == [large, b"ab", b""]

    with pytest.raises(DistStoreError):
        store.wait(["count", "late"], timedelta(milliseconds=20))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(store.wait, ["count", "late"])
        other.set("late", "at last")
        waiting.result()
    assert store.get("late") == b"at last"
    assert set(store.list_keys()) == {"from rust", "from python", "count", "log", "empty", "large", "late"}
    queues(store, other)
    barriers(store, other)
    print("passed", flush=True)


def queues(store, other):
    for item in ("a", "b"):
        store.queue_push("queue", item)
    assert store.queue_len("queue") == 2 and other.check(["queue"])
    assert [other.queue_pop("queue"), other.queue_pop("queue", block=False)] == [b"a", b"b"]
    with pytest.raises(QueueEmptyError):
        store.queue_pop("queue", block=False)
    with ThreadPoolExecutor() as pool:
        popping = pool.submit(store.queue_pop, "queue")
        other.queue_push("queue", "c")
        assert popping.result() == b"c"
    assert store.queue_len("queue") == 0


def barriers(store, other):
    with pytest.raises(DistStoreError, match="barrier timeout"):
        store.barrier("alone", 2, timedelta(milliseconds=20))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(store.barrier, "both", 2)
        other.barrier("both", 2)
        first.result()
    assert store.get("both") == b"2"


{"client": client, "server": server}[sys.argv[1]](*sys.argv[2:])
