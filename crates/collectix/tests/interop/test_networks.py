"""Networks that other libraries stumble over."""

import os
import re
import statistics
import time
from pathlib import Path

import pytest
from conftest import HELLO, assert_succeeds, await_joined, greeting, rings

STORES = ["env://", "file://{folder}/store"]


def test_two_hosts_of_two_ranks_share_memory_within_and_use_tcp_between(cluster):
    first, second = cluster.pair()
    ranks = cluster.job([first, first, second, second], held=True)
    await_joined(ranks)
    assert [rings(rank) for rank in ranks] == [1] * 4
    # Each of four pairs has one connection for frames and one for the rest.
    assert len(first.run("ss -Htn state established dst 10.77.0.2").splitlines()) == 8
    cluster.release()
    assert_succeeds(ranks)


def test_names_that_resolve_to_loopback(cluster):
    first, second = cluster.pair()
    first.set_names("127.0.1.1 node0\n10.77.0.2 node1")
    second.set_names("127.0.1.1 node1\n10.77.0.1 node0")
    assert_succeeds(cluster.job([first, first, second, second], MASTER_ADDR="node0"))


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("bridge", ["docker0", "a0"])
def test_an_unrouted_bridge_with_one_address_on_both_hosts(cluster, store, bridge):
    hosts = [cluster.host(), cluster.host()]
    for number, host in enumerate(hosts, 1):
        host.run(f"ip link add {bridge} index 1000 up type bridge; ip address add 10.0.0.1/16 dev {bridge}")
        host.run(f"ip address add 10.77.0.{number}/24 dev eth0")
    assert_succeeds(cluster.job(hosts * 2, COLLECTIX_STORE=store.format(folder=cluster.folder)))


@pytest.mark.parametrize("store", STORES)
def test_ipv6_only(cluster, store):
    hosts = [cluster.host("fd77::1/64"), cluster.host("fd77::2/64")]
    store = store.format(folder=cluster.folder)
    assert_succeeds(cluster.job(hosts * 2, MASTER_ADDR="[fd77::1]", COLLECTIX_STORE=store))


def test_a_dual_stack_with_a_name_in_each_family(cluster):
    hosts = [cluster.host(f"10.77.0.{number}/24", f"fd77::{number}/64") for number in (1, 2, 3)]
    for host, address in zip(hosts, ["10.77.0.1", "fd77::1", "10.77.0.1"], strict=True):
        host.set_names(f"{address} node0\nfd77::2 node1")
    assert_succeeds(cluster.job(hosts, MASTER_ADDR="node0"))


def test_a_host_whose_own_name_does_not_resolve_starts_quietly(cluster):
    host = cluster.host("10.77.0.1/24")
    started = time.monotonic()
    outputs = [rank.finish() for rank in cluster.job([host, host], MASTER_ADDR="node0")]
    print(f"started and ended in {time.monotonic() - started:.2f} s")
    assert all(output.count("\n") == 1 and output.endswith(greeting(2)) for output in outputs)


def test_a_firewall_that_lets_four_ports_through(cluster):
    hosts = cluster.pair()
    for host in hosts:
        host.run("""nft 'table inet wall { chain input { type filter hook input priority 0; policy drop;
            iif lo accept; tcp dport 29500-29503 accept; tcp sport 29500-29503 accept; }; }'""")
    ranks = cluster.job(hosts * 3, held=True, COLLECTIX_PORTS="29500-29503")
    await_joined(ranks)
    ports = [int(address.rpartition(":")[2]) for host in hosts for address in host.listeners()]
    assert len(ports) == 6 and all(29500 <= port <= 29503 for port in ports)
    cluster.release()
    assert_succeeds(ranks)


def test_a_firewall_that_was_not_configured_is_suspected(cluster):
    hosts = cluster.pair()
    hosts[1].run("""nft 'table inet wall { chain input { type filter hook input priority 0; policy drop;
        tcp sport 29500 accept; }; }'""")
    assert "is a firewall between them?" in cluster.job(hosts, COLLECTIX_TIMEOUT=2)[1].finish(1)


def test_an_interface_can_be_chosen(cluster):
    hosts = cluster.pair()
    hosts[0].run(f"ip link add fast type veth peer name fast netns {hosts[1].namespace}")
    for number, host in enumerate(hosts, 1):
        host.run(f"ip address add 10.88.0.{number}/24 dev fast; ip link set fast up")
    ranks = cluster.job(hosts, held=True, COLLECTIX_INTERFACE="fast")
    await_joined(ranks)
    assert [address.partition(":")[0] for address in hosts[1].listeners()] == ["10.88.0.2"]
    assert set(re.findall(r"10\.\d+", hosts[1].run("ss -Htn state established"))) == {"10.88"}


def test_an_address_behind_nat_can_be_advertised(cluster):
    outside, router = cluster.pair()
    inside = cluster.host()
    router.run(f"""ip link add in type veth peer name in netns {inside.namespace}
        ip address add 10.99.0.1/24 dev in; ip link set in up; echo 1 > /proc/sys/net/ipv4/ip_forward
        nft 'table ip nat {{
            chain inward {{ type nat hook prerouting priority -100; iif eth0 dnat to 10.99.0.2; }}
            chain outward {{ type nat hook postrouting priority 100; oif eth0 masquerade; }}
        }}'""")
    inside.run("ip address add 10.99.0.2/24 dev in; ip link set in up; ip route add default via 10.99.0.1")
    assert_succeeds(
        cluster.job([outside, inside], each=lambda rank: {"COLLECTIX_ADDRESS": "10.77.0.2"} if rank else {})
    )


def test_a_tiny_dev_shm_that_the_ranks_do_not_share(cluster):
    ranks = cluster.job(
        [cluster.host("10.77.0.1/24")] * 4, held=True, setup="mount -t tmpfs -o size=1m none /dev/shm"
    )
    await_joined(ranks)
    assert [rings(rank) for rank in ranks] == [3] * 4


def test_256_processes_join_with_few_descriptors_and_connections(cluster):
    launcher = os.environ["COLLECTIX_TEST_COMMAND"]
    started = time.monotonic()
    command = [launcher, "run", "-n", 256, "--", HELLO, "--until", cluster.end]
    job = cluster.host().start(*command, setup="ulimit -n 1024")
    job.await_text(greeting(256), 256)
    took = time.monotonic() - started

    def sockets(process):
        return sum(
            str(link.readlink()).startswith("socket") for link in Path(f"/proc/{process}/fd").iterdir()
        )

    most = max(map(sockets, re.findall(r"is process (\d+)", job.output())))
    print(f"256 processes joined and reduced in {took:.1f} s, with at most {most} sockets each")
    # A barrier's two peers and an all-reduce's one at each of eight levels, the tree, and a few of its own.
    assert most <= 3 * 8 + 3 + 8
    cluster.release()
    job.finish()


def test_busy_neighbours_slow_the_start_only_in_proportion(cluster):
    # The loops are in the job's own session, because Linux may share the cores among sessions first.
    script = """for loop in $(seq $1); do timeout 60 sh -c 'while :; do :; done' & loops+=" $!"; done
        for start in 1 2 3 4 5; do time "$2" run -n 8 -- "$3" >/dev/null || break; done
        kill $loops 2>/dev/null; true"""
    host, launcher = cluster.host(), os.environ["COLLECTIX_TEST_COMMAND"]

    def start_time(loops):
        times = host.start("bash", "-c", script, "bash", loops, launcher, HELLO, TIMEFORMAT="%R").finish()
        return statistics.median(map(float, times.split()))

    alone, crowded = start_time(0), start_time(4 * len(os.sched_getaffinity(0)))
    print(f"8 ranks start in {alone:.2f} s, and in {crowded:.2f} s beside four busy loops for each core")
    # Their fair share of the cores is a fifth.
    assert crowded < 4 * 5 * alone
