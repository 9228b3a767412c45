"""The path of GPU tensors below PyTorch, on the emulator, since no build of PyTorch runs on that."""

import contextlib
import ctypes
import logging
import os
import threading
from ctypes import byref, c_size_t, c_void_p
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from collectix import _devices
from collectix._native import Stream

TO_HOST = 2
BYTES = 1 << 22


class EmulatedGpu:
    """One device of the emulator, and the stream that stands for PyTorch's current one."""

    def __init__(self, ordinal):
        self.hip, self.ordinal, self.stream = (
            ctypes.CDLL(os.environ["COLLECTIX_HIP_LIBRARY"]),
            ordinal,
            c_void_p(),
        )
        assert self.hip.hipSetDevice(ordinal) == 0
        assert self.hip.hipStreamCreateWithFlags(byref(self.stream), 1) == 0

    def hang_next_kernel(self, site=b"kernel"):
        self.hip.hipEmulatorInject(c_size_t(self.ordinal), site, c_size_t(1), 0)

    def release(self):
        self.hip.hipEmulatorRelease(c_size_t(self.ordinal))


class EmulatedTensor:
    """Bytes on an emulated device, which its stream is about to fill. In all else it is a host tensor."""

    is_cpu = False

    def __init__(self, gpu, length, value):
        self.gpu, self.host, self.memory = gpu, torch.empty(length, dtype=torch.uint8), c_void_p()
        assert gpu.hip.hipMalloc(byref(self.memory), c_size_t(length)) == 0
        assert gpu.hip.hipMemsetAsync(self.memory, value, c_size_t(length), gpu.stream) == 0

    def __getattr__(self, name):
        return getattr(self.host, name)

    def data_ptr(self):
        return self.memory.value

    def cpu(self):
        hip, target = self.gpu.hip, c_void_p(self.host.data_ptr())
        assert hip.hipStreamSynchronize(self.gpu.stream) == 0
        assert hip.hipMemcpy(target, self.memory, c_size_t(self.nbytes), TO_HOST) == 0
        return self.host


selection = threading.local()


@contextlib.contextmanager
def select(gpu):
    previous, selection.gpu = getattr(selection, "gpu", None), gpu
    yield
    selection.gpu = previous


@pytest.fixture(params=[Stream.hip, Stream.cuda], ids=["hip", "cuda"])
def calls(request, monkeypatch):
    """A function that gives the default group's backend, which takes emulated tensors."""
    monkeypatch.setattr(_devices, "common_device", lambda tensors: tensors[0].gpu)
    monkeypatch.setattr(_devices, "current_stream", lambda gpu: request.param(gpu.ordinal, gpu.stream.value))
    monkeypatch.setattr(torch.cuda, "device", select)
    for name in ["COLLECTIX_RCCL_LIBRARY", "COLLECTIX_NCCL_LIBRARY"]:
        monkeypatch.setenv(name, os.environ["COLLECTIX_HIP_LIBRARY"])
    monkeypatch.setenv("COLLECTIX_VENDOR", "off")
    return lambda: dist.group.WORLD._get_backend(torch.device("cpu"))


def all_reduce(calls, tensor):
    return calls().allreduce([tensor], dist.AllreduceOptions())


def test_a_call_follows_the_work_on_its_stream(on_ranks, calls):
    @on_ranks(2)
    def _(rank):
        all_reduce(calls, tensor := EmulatedTensor(EmulatedGpu(rank), BYTES, rank + 1)).wait()
        assert tensor.cpu().eq(3).all()


@pytest.mark.parametrize("vendor", ["off", "required"])
def test_a_shorter_message_leaves_the_rest_of_a_receive_alone(on_ranks, calls, monkeypatch, vendor):
    monkeypatch.setenv("COLLECTIX_VENDOR", vendor)

    @on_ranks(2)
    def _(rank):
        gpu, sent = EmulatedGpu(rank), BYTES // 2 + 5
        if rank == 0:
            calls().send([EmulatedTensor(gpu, sent, 1)], 1, 0).wait()
        else:
            calls().recv([tensor := EmulatedTensor(gpu, BYTES, 2)], 0, 0).wait()
            assert tensor.cpu()[:sent].eq(1).all() and tensor.cpu()[sent:].eq(2).all()
        calls().barrier(dist.BarrierOptions()).wait()


@pytest.mark.parametrize("path", [("COLLECTIX_VENDOR", "required"), ("COLLECTIX_STREAM_WAIT", "1")])
def test_wait_holds_the_stream_and_not_the_host(on_ranks, calls, monkeypatch, path):
    monkeypatch.setenv(*path)

    @on_ranks(2)
    def _(rank):
        gpu = EmulatedGpu(rank)
        all_reduce(calls, EmulatedTensor(gpu, 8, 0)).wait(timedelta(seconds=30))
        gpu.hang_next_kernel()
        tensor = EmulatedTensor(gpu, 8, rank + 1)
        works = [work for work in (all_reduce(calls, tensor) for _ in range(5)) if work.wait()]
        assert not any(work.is_completed() for work in works)
        gpu.release()
        assert tensor.cpu().eq(3 << 4).all()


def test_a_failure_after_wait_is_logged_and_raised_by_the_next_call(on_ranks, calls, monkeypatch):
    monkeypatch.setenv("COLLECTIX_VENDOR", "required")

    @on_ranks(2)
    def _(rank):
        gpu, messages, logged = EmulatedGpu(rank), [], threading.Event()
        logging.getLogger("collectix").addFilter(
            lambda record: (messages.append(record.getMessage()), logged.set())
        )
        all_reduce(calls, EmulatedTensor(gpu, 8, 0)).wait(timedelta(seconds=30))
        # Rank 1 makes its call only once rank 0's wait has returned.
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            all_reduce(calls, EmulatedTensor(gpu, 8, 1)).wait()
            store.set("waited", "")
            assert logged.wait(30) and "is invalid" in messages[0] and "9 \u00d7 u8" in messages[0]
        else:
            store.wait(["waited"])
        with pytest.raises(dist.DistBackendError, match="9 \u00d7 u8"):
            all_reduce(calls, EmulatedTensor(gpu, 9, 1)).wait(timedelta(seconds=30) if rank else None)


def test_a_future_is_completed_with_the_call_s_gpu_current(on_ranks, calls):
    @on_ranks(2)
    def _(rank):
        gpu, seen, has_run = EmulatedGpu(rank), [], threading.Event()
        gpu.hang_next_kernel()
        future = all_reduce(calls, EmulatedTensor(gpu, 8, 1)).get_future_result()
        future.add_done_callback(lambda _: (seen.append(getattr(selection, "gpu", None)), has_run.set()))
        gpu.release()
        assert has_run.wait(30) and seen == [gpu]
