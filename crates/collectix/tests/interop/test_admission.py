"""Who gets in, and what can be seen on the wire."""

import os
import subprocess
import sys

import pytest
from conftest import HELLO, assert_succeeds, await_joined, greeting

TOKEN = "correct horse battery staple"

RECORD = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
print("ready", flush=True)
with open(sys.argv[1], "wb", buffering=0) as file:
    while True:
        file.write(tap.recv(1 << 16))
"""


def traffic(cluster, **variables):
    """All that crosses the test's own switch during a job."""
    hosts, file = cluster.pair(), cluster.folder / "traffic"
    cluster.switch.start(sys.executable, "-c", RECORD, file).await_text("ready")
    assert_succeeds(cluster.job(hosts * 2, **variables))
    return file.read_bytes()


def credentials(folder, authority):
    """Made as the manual says."""
    folder.mkdir()
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    script = f"""
        [ -e {authority}.key ] ||
            openssl req -x509 {key} -subj /CN=ca -keyout {authority}.key -out {authority}.crt
        openssl req -x509 {key} -subj /CN=rank -addext basicConstraints=CA:false \
            -CA {authority}.crt -CAkey {authority}.key -keyout tls.key -out tls.crt
        cp {authority}.crt ca.crt"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return folder


def test_a_job_on_one_machine_listens_on_loopback_and_has_a_token(cluster):
    host, launcher = cluster.host("10.77.0.1/24"), os.environ["COLLECTIX_TEST_COMMAND"]
    job = host.start(launcher, "run", "-n", 3, "--", HELLO, "--until", cluster.end)
    job.await_text(greeting(3), 3)
    assert [address.partition(":")[0] for address in host.listeners()] == ["127.0.0.1"] * 3
    show = [launcher, "run", "-n", 2, "--no-prefix", "--", "printenv", "COLLECTIX_TOKEN"]
    one, other = (set(host.start(*show).finish().split()) for _ in range(2))
    assert len(one) == len(other) == 1 and one != other


def test_the_token_does_not_cross_the_wire(cluster):
    seen = traffic(cluster, COLLECTIX_TOKEN=TOKEN)
    assert b"hello from" in seen and TOKEN.encode() not in seen


def test_under_tls_no_data_does(cluster):
    seen = traffic(cluster, COLLECTIX_TLS=credentials(cluster.folder / "tls", "../authority"))
    assert b"\x17\x03\x03" in seen and b"hello from" not in seen


@pytest.mark.parametrize("stranger", [0, 1])
def test_a_certificate_of_another_authority_is_refused_at_either_end(cluster, stranger):
    own = credentials(cluster.folder / "own", "../authority")
    other = credentials(cluster.folder / "other", "../elsewhere")
    (other / "ca.crt").write_bytes((own / "ca.crt").read_bytes())
    folders = [other, own] if stranger == 0 else [own, other]
    for rank in cluster.job(cluster.pair(), each=lambda rank: {"COLLECTIX_TLS": folders[rank]}):
        assert "TLS: " in rank.finish(1)


def test_ranks_that_differ_on_tls_are_told_so(cluster):
    folder = credentials(cluster.folder / "tls", "../authority")
    for rank in cluster.job(cluster.pair(), each=lambda rank: {"COLLECTIX_TLS": folder if rank else ""}):
        assert "rank 1 has COLLECTIX_TLS set, and rank 0 has not" in rank.finish(1)


def test_a_death_under_tls_is_named(cluster):
    folder = credentials(cluster.folder / "tls", "../authority")
    ranks = cluster.job(cluster.pair() * 2, held=True, COLLECTIX_TLS=folder)
    await_joined(ranks)
    ranks.pop(1).child.kill()
    assert all("rank 1 died" in rank.finish(1) for rank in ranks)


def test_the_library_s_own_tests_pass_under_tls(cluster):
    folder = credentials(cluster.folder / "tls", "../authority")
    tests = [os.environ["COLLECTIX_TEST_API"], "collectives::", "mail::", "subgroups::", "work::"]
    assert " 0 passed" not in cluster.host().start(*tests, COLLECTIX_TLS=folder).finish()
