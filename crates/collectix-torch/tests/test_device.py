"""The path of GPU tensors below PyTorch, on the emulator, since no build of PyTorch runs on that."""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch
import torch.distributed as dist
from collectix import _devices
from collectix._native import Stream

TO_HOST = 2
BYTES = 1 << 22


class EmulatedTensor:
    """Bytes on the emulated device, which a stream is about to fill. In all else it is a host tensor."""

    is_cpu = False

    def __init__(self, length, value):
        self.hip = ctypes.CDLL(os.environ["COLLECTIX_HIP_LIBRARY"])
        self.host, self.memory, self.stream = torch.empty(length, dtype=torch.uint8), c_void_p(), c_void_p()
        assert self.hip.hipMalloc(byref(self.memory), c_size_t(length)) == 0
        assert self.hip.hipStreamCreateWithFlags(byref(self.stream), 1) == 0
        assert self.hip.hipMemsetAsync(self.memory, value, c_size_t(length), self.stream) == 0

    def __getattr__(self, name):
        return getattr(self.host, name)

    def data_ptr(self):
        return self.memory.value

    def cpu(self):
        assert (
            self.hip.hipMemcpy(c_void_p(self.host.data_ptr()), self.memory, c_size_t(self.nbytes), TO_HOST)
            == 0
        )
        return self.host


@pytest.fixture(params=[Stream.hip, Stream.cuda], ids=["hip", "cuda"])
def calls(request, monkeypatch):
    """A function that gives the default group's backend, which takes emulated tensors."""
    monkeypatch.setattr(_devices, "current_stream", lambda tensors: request.param(0, tensors[0].stream.value))
    return lambda: dist.group.WORLD._get_backend(torch.device("cpu"))


def test_a_call_follows_the_work_on_its_stream(on_ranks, calls):
    @on_ranks(2)
    def _(rank):
        calls().allreduce([tensor := EmulatedTensor(BYTES, rank + 1)], dist.AllreduceOptions()).wait()
        assert tensor.cpu().eq(3).all()


def test_a_shorter_message_leaves_the_rest_of_a_receive_alone(on_ranks, calls):
    @on_ranks(2)
    def _(rank):
        sent = BYTES // 2 + 5
        if rank == 0:
            calls().send([EmulatedTensor(sent, 1)], 1, 0).wait()
        else:
            calls().recv([tensor := EmulatedTensor(BYTES, 2)], 0, 0).wait()
            assert tensor.cpu()[:sent].eq(1).all() and tensor.cpu()[sent:].eq(2).all()
