"""The path of GPU tensors below PyTorch, on the emulator, since no build of PyTorch runs on that."""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch
import torch.distributed as dist
from collectix._native import Line, Operation, Operator, Stream

TO_HOST = 2


@pytest.mark.parametrize("wrap", [Stream.hip, Stream.cuda], ids=["hip", "cuda"])
def test_a_call_follows_the_work_on_its_stream(on_ranks, wrap):
    @on_ranks(2)
    def _(rank):
        hip = ctypes.CDLL(os.environ["COLLECTIX_HIP_LIBRARY"])
        memory, stream, result = c_void_p(), c_void_p(), torch.empty(1 << 22, dtype=torch.uint8)
        size = c_size_t(len(result))
        assert hip.hipMalloc(byref(memory), size) == hip.hipStreamCreateWithFlags(byref(stream), 1) == 0
        assert hip.hipMemsetAsync(memory, rank + 1, size, stream) == 0

        group = dist.group.WORLD._get_backend(torch.device("cpu"))._member.group()
        spans, on = [(None, memory.value, size.value)], wrap(0, stream.value)
        operation = Operation("all_reduce", op=Operator("SUM"))
        call = group.start(operation, "u8", [], spans, on, Line(__file__, 0))
        call.wait()
        call.check()
        assert hip.hipMemcpy(c_void_p(result.data_ptr()), memory, size, TO_HOST) == 0
        assert result.eq(3).all()
