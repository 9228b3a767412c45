"""Groups whose members are replaced, through PyTorch's reconfigure calls."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conftest import PATIENCE, fork, needs_torch
from torch.distributed import DistBackendError
from torch.nn.parallel import DistributedDataParallel

KILLED = -signal.SIGKILL
# Longer than a test may take, so only a test that sets another can end by a timeout.
FOR_EVER = timedelta(hours=1)


class Process:
    """One of a test's processes. They exchange handles through a file, and their groups share no store."""

    def __init__(self, index: int, folder: Path) -> None:
        self.index = index
        self.board = dist.FileStore(str(folder / "board"), -1)
        self.board.set_timeout(timedelta(seconds=PATIENCE))
        self.restart()

    def restart(self) -> None:
        store = dist.HashStore()
        dist.init_process_group(
            "collectix", store=store, rank=0, world_size=1, timeout=FOR_EVER, enable_reconfigure=True
        )

    def handles(self, uuid: int, members: list[int]) -> list[str]:
        self.board.set(f"{uuid}/{self.index}", dist._get_reconfigure_handle())
        return [self.board.get(f"{uuid}/{member}").decode() for member in members]

    def form(self, uuid: int, members: list[int]) -> None:
        """If this process is a member, joins and checks the new group."""
        if self.index in members:
            assert dist._reconfigure(uuid, self.handles(uuid, members)).wait()
            self.check(members)

    def check(self, members: list[int]) -> None:
        assert (dist.get_rank(), dist.get_world_size()) == (members.index(self.index), len(members))
        assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(members)))
        gathered = [torch.empty(1, dtype=torch.int64) for _ in members]
        dist.all_gather(gathered, torch.tensor([self.index]))
        assert torch.cat(gathered).tolist() == members

    def meet(self, name: str, members: list[int]) -> None:
        self.board.set(f"{name}/{self.index}", "")
        self.board.wait([f"{name}/{member}" for member in members])


@pytest.fixture
def on_processes(tmp_path, monkeypatch):
    """A decorator that runs the function on each of some processes, whose groups have no members yet."""
    if torch.__version__ < "2.14.dev0":
        pytest.skip("it needs PyTorch 2.14")
    monkeypatch.setenv("COLLECTIX_INTERFACE", "lo")

    def on(count, *, statuses=None):
        def run(body):
            def main(index):
                body(Process(index, tmp_path))
                dist.destroy_process_group()

            fork(count, main, statuses=statuses)

        return run

    return on


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def status():
    return dist.group.WORLD._get_backend(torch.device("cpu")).get_error().name


def until(condition) -> None:
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def thread_names() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        try:
            names.append((task / "comm").read_text().strip())
        except OSError:  # The thread has just ended.
            continue
    return sorted(names)


def once_joining(action) -> None:
    """Runs the action on another thread, once this process is waiting for the new group's other members."""
    is_joining = lambda: "collectix-store" in thread_names()  # noqa: E731
    until(lambda: not is_joining())
    threading.Thread(target=lambda: (until(is_joining), action()), daemon=True).start()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_group_grows_shrinks_and_changes_its_order(on_processes, monkeypatch, transport):
    monkeypatch.setenv("COLLECTIX_TRANSPORT", transport)

    @on_processes(4)
    def _(process):
        assert dist._supports_reconfigure()
        for uuid, members in enumerate([[1], [0, 1], [0, 1, 2, 3], [3, 1, 2], [2], [1, 0], [3, 2, 1, 0]]):
            process.form(uuid, members)


def test_a_set_of_handles_gives_every_process_the_same_order(on_processes):
    @on_processes(3)
    def _(process):
        dist._reconfigure(1, set(process.handles(1, [0, 1, 2]))).wait()
        dist.all_gather_object(members := [None] * 3, process.index)
        assert sorted(members) == [0, 1, 2]
        process.check(members)


def test_the_group_itself_can_carry_the_next_handles(on_processes):
    """The first rank to finish the exchange must not fail it on the others."""

    @on_processes(3)
    def _(process):
        process.form(0, [0, 1, 2])
        handles = process.handles(1, [0, 1, 2])
        value = torch.tensor([7.0 * (process.index == 0)])
        if process.index == 0:
            once_joining(lambda: process.board.set("has left", ""))
        else:
            process.board.wait(["has left"])
        dist.broadcast(value, 0)
        assert value.item() == 7
        dist._reconfigure(1, handles).wait()
        for uuid in range(2, 12):
            dist.all_gather_object(handles, dist._get_reconfigure_handle())
            dist._reconfigure(uuid, handles).wait()
        process.check([0, 1, 2])


def test_ddp_and_subgroups_work_after_a_reconfiguration(on_processes):
    @on_processes(3)
    def _(process):
        process.form(1, [0, 1, 2])
        pair = dist.new_group([0, 1])
        process.form(2, [0, 1, 2])
        model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([3.0 * process.index])).backward()
        assert model.module.weight.grad.item() == 3
        ends = dist.new_group([0, 2])
        for group, members in ((pair, [0, 1]), (ends, [0, 2])):
            if process.index in members:
                dist.all_reduce(total := torch.tensor(process.index + 1), group=group)
                assert total == sum(members) + 2


@needs_torch("2.14")
def test_a_subgroup_made_before_any_reconfiguration_meets_at_the_store(tmp_path):
    def main(rank):
        url = f"file://{tmp_path}/store"
        dist.init_process_group("collectix", url, rank=rank, world_size=2, enable_reconfigure=True)
        dist.all_reduce(total := torch.tensor(rank + 1), group=dist.new_group([0, 1]))
        assert total == 3
        dist.destroy_process_group()

    fork(2, main)


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_go_on_without_a_dead_rank_and_take_in_a_new_one(on_processes, victim):
    @on_processes(4, statuses=[KILLED * (index == victim) for index in range(4)])
    def _(process):
        survivors = [index for index in range(3) if index != victim]
        process.form(1, [0, 1, 2])
        process.meet("formed", [0, 1, 2, 3])
        if process.index == victim:
            die()
        if process.index in survivors:
            assert status() == "SUCCESS"
            with pytest.raises(DistBackendError, match=f"rank {victim} died"):
                dist.all_reduce(torch.ones(1))
            assert status() == "COMM_ERROR"
        process.form(2, survivors)
        process.form(3, [3, *survivors])
        assert status() == "SUCCESS"


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_death_fails_the_reconfiguration_and_the_next_one_works(on_processes, victim, moment):
    @on_processes(4, statuses=[KILLED * (index == victim) for index in range(4)])
    def _(process):
        survivors = [index for index in range(4) if index != victim]
        handles = process.handles(1, [0, 1, 2, 3])
        if process.index == victim:
            die() if moment == "before" else once_joining(die)
        # Rank 3 keeps the group from forming until the victim is dead.
        if process.index == 3:
            process.board.wait(["failed/1"])
        with pytest.raises(DistBackendError, match=rf"uuid 1.*rank {victim} has died"):
            dist._reconfigure(1, handles)
        with pytest.raises(DistBackendError, match="no members until a reconfiguration succeeds"):
            dist.barrier()
        assert status() == "COMM_ERROR"
        process.meet("failed", survivors)
        process.form(2, survivors)


def test_a_rank_that_never_comes_is_named_at_the_timeout(on_processes):
    @on_processes(2)
    def _(process):
        handles = process.handles(1, [0, 1])
        if process.index == 1:
            with pytest.raises(DistBackendError, match="rank 0 of 2 did not arrive"):
                dist._reconfigure(1, handles, timeout=timedelta(milliseconds=300))
        process.meet("failed", [0, 1])
        process.form(2, [0, 1])


def test_the_timeout_of_a_reconfiguration_is_not_that_of_later_calls(on_processes):
    @on_processes(2)
    def _(process):
        if process.index == 0:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=200))
        dist._reconfigure(1, process.handles(1, [0, 1]), timeout=FOR_EVER)
        if process.index == 0:
            with pytest.raises(DistBackendError, match="the timeout is that of"):
                dist.barrier()
            assert status() == "TIMEOUT"
        process.meet("failed", [0, 1])


@pytest.mark.parametrize("interruption", ["abort", "ctrl-c"])
def test_an_interrupted_reconfiguration_fails_on_the_others_too(on_processes, interruption):
    @on_processes(3)
    def _(process):
        handles = process.handles(1, [0, 1, 2])
        expected = pytest.raises(DistBackendError, match=r"rank 1 (aborted|gave up|has died or destroyed)")
        if process.index == 1 and interruption == "abort":
            once_joining(dist.group.WORLD.abort)
        elif process.index == 1:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            once_joining(lambda: os.kill(os.getpid(), signal.SIGINT))
            expected = pytest.raises(KeyboardInterrupt)
        if process.index < 2:
            with expected:
                dist._reconfigure(1, handles)
        process.meet("failed", [0, 1, 2])
        process.form(2, [0, 1, 2])


@pytest.mark.parametrize("kind", ["all_reduce", "strided", "send", "recv"])
def test_a_work_in_flight_fails_and_is_not_matched_in_the_new_group(on_processes, kind):
    @on_processes(2)
    def _(process):
        process.form(1, [0, 1])
        old = torch.full([1 << 16], 100.0)
        if process.index == 0:
            work = {
                "all_reduce": lambda: dist.all_reduce(old, async_op=True),
                "strided": lambda: dist.all_reduce(old[::2], async_op=True),
                "send": lambda: dist.isend(old, 1),
                "recv": lambda: dist.irecv(old, 1),
            }[kind]()
            future = work.get_future()
        process.form(2, [0, 1])

        dist.all_reduce(new := torch.ones(1 << 16))
        assert new.eq(2).all()
        for sender in (0, 1):
            message = torch.full([1 << 16], float(process.index))
            dist.send(message, 1 - sender) if process.index == sender else dist.recv(message, sender)
            assert message.eq(sender).all()
        if process.index == 0:
            for wait in (work.wait, future.wait):
                # Before 2.16, a future cannot carry the error's type.
                with pytest.raises(RuntimeError, match=r"rank 0 aborted|rank 1 left"):
                    wait()
            assert not work.is_success() and old.eq(100).all() and status() == "SUCCESS"


def test_works_in_flight_fail_even_if_their_peer_does_nothing(on_processes):
    @on_processes(2)
    def _(process):
        process.form(1, [0, 1])
        process.meet("formed", [0, 1])
        if process.index == 0:
            works = [dist.irecv(torch.ones(1), 1), dist.all_reduce(torch.ones(1), async_op=True)]
            process.form(2, [0])
            for work in works:
                with pytest.raises(DistBackendError, match="rank 0 aborted"):
                    work.wait()
        process.meet("failed", [0, 1])


def test_a_rank_that_is_left_out_is_released_from_its_call(on_processes):
    @on_processes(3)
    def _(process):
        process.form(1, [0, 1, 2])
        if process.index == 2:
            with pytest.raises(DistBackendError, match=r"rank [01] left"):
                dist.all_reduce(torch.ones(1))
        process.form(2, [0, 1])
        process.form(3, [0, 1, 2])


def test_bad_arguments_are_refused_and_leave_the_group_as_it_was(on_processes):
    @on_processes(2)
    def _(process):
        used = process.handles(1, [0, 1])
        process.form(1, [0, 1])
        good = process.handles(2, [0, 1])
        own, other = good[process.index], good[1 - process.index]
        assert dist._get_reconfigure_handle() == own
        for handles, why in [
            ([], "there are no handles"),
            ([own, other, own], "handles 0 and 2 are the same"),
            ([own, "gloo:0:-1:0:"], "handle 1 does not come from a collectix group"),
            ([other[:-2], own], "handle 0 is damaged or cut short"),
            ([other], "handle of this process is not among"),
            (used, "a handle serves one reconfiguration"),
        ]:
            with pytest.raises(DistBackendError, match=why) as refusal:
                dist._reconfigure(2, handles)
            assert own[-16:] not in str(refusal.value), "a handle is a secret"
        with pytest.raises(DistBackendError, match="the timeout is 0 s"):
            dist._reconfigure(2, good, timeout=timedelta(0))
        process.check([0, 1])
        dist._reconfigure(2, good).wait()
        process.check([0, 1])


@pytest.mark.parametrize("stale", [0, 1])
@pytest.mark.parametrize("cause", ["used", "destroyed"])
def test_a_stale_handle_of_a_peer_is_named(on_processes, stale, cause):
    @on_processes(2)
    def _(process):
        handles = process.handles(1, [0, 1])
        if process.index == stale and cause == "used":
            dist._reconfigure(0, [handles[stale]])
        elif process.index == stale:
            dist.destroy_process_group()
            process.restart()
        process.meet("is stale", [0, 1])
        if process.index != stale:
            with pytest.raises(DistBackendError, match=f"rank {stale} .* its handle is stale"):
                dist._reconfigure(1, handles)
        process.meet("failed", [0, 1])
        process.form(2, [0, 1])


@pytest.mark.parametrize("difference", ["uuid", "order", "stranger"])
def test_ranks_with_different_arguments_form_no_group(on_processes, difference):
    @on_processes(3)
    def _(process):
        uuid, handles = 1, process.handles(1, [0, 1, 2])
        if process.index == 2 and difference == "uuid":
            uuid = 9
        elif process.index == 2 and difference == "order":
            handles[1:] = handles[2], handles[1]
        elif process.index == 2:
            handles[1] = handles[1][:-8] + "0" * 8
        why = {
            "uuid": "rank 2 has the uuid 9, and rank 0 has 1",
            "order": "rank 1",
            "stranger": "rank 2 was given other handles than rank 0",
        }
        with pytest.raises(DistBackendError, match=why[difference]):
            dist._reconfigure(uuid, handles)
        process.meet("failed", [0, 1, 2])
        process.form(2, [0, 1, 2])


def test_hundreds_of_reconfigurations_leak_nothing(on_processes):
    def resources():
        """A port is held by a descriptor, and a shared-memory link by a mapping."""
        mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if " rw-s " in line]
        return len(thread_names()), len(list(Path("/proc/self/fd").iterdir())), len(mappings)

    @on_processes(3)
    def _(process):
        def churn(uuids):
            for uuid in uuids:
                members = [(uuid + place) % 3 for place in range(3)]
                if uuid % 10 == 5:
                    # The last member uses up its handle alone, so the others fail.
                    handles = process.handles(uuid, members)
                    if process.index == members[-1]:
                        dist._reconfigure(uuid, handles[-1:])
                    else:
                        # The library's threads may outlive a join that was given up, until its timeout.
                        with pytest.raises(DistBackendError, match="stale"):
                            dist._reconfigure(uuid, handles, timeout=timedelta(seconds=PATIENCE / 4))
                    continue
                process.form(uuid, members)
                if uuid % 10 == 7:
                    process.meet(f"formed {uuid}", members)
                    works.append(dist.irecv(torch.ones(1), (dist.get_rank() + 1) % 3))

        works = []
        churn(range(10))
        # Alone, a process has no link. Any that are still closing only raise this count.
        process.form(10, [process.index])
        before = resources()
        churn(range(11, 210))
        process.form(210, [process.index])
        try:
            until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))
        finally:
            print("threads, descriptors and mappings:", before, "and then", resources(), flush=True)
        process.meet("measured", [0, 1, 2])


def test_a_destroyed_group_cannot_be_reconfigured(on_processes):
    @on_processes(1)
    def _(process):
        group, handle = dist.group.WORLD, dist._get_reconfigure_handle()
        with pytest.raises(DistBackendError, match="no members until a reconfiguration succeeds"):
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        for call in (
            lambda: dist._get_reconfigure_handle(group),
            lambda: dist._reconfigure(1, [handle], group),
        ):
            with pytest.raises(DistBackendError, match="has been destroyed"):
                call()
        process.restart()


def test_an_ordinary_group_says_what_reconfiguring_needs(on_ranks):
    @on_ranks(1)
    def _(rank):
        assert not dist.group.WORLD.supports_reconfigure
        with pytest.raises(
            DistBackendError, match=r"init_process_group\(enable_reconfigure=True\)"
        ) as refusal:
            dist.group.WORLD.get_reconfigure_handle()
        assert ("use 2.14 or later" in str(refusal.value)) == (not hasattr(dist, "_reconfigure"))
