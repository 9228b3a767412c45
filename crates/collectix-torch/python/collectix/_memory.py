"""Presents a call's tensors as spans of bytes.

The library needs each to be contiguous, and whatever it writes to overlap nothing else. A tensor that falls
short is replaced by a copy, and only such a one.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from . import _devices

# What keeps the bytes allocated, their address and their number.
Span: TypeAlias = tuple[object, int, int]
# The addresses at which some bytes start and end.
Extent: TypeAlias = tuple[int, int]
# What is left to do once a call has succeeded. It may run on any thread, and again if it is interrupted.
Step: TypeAlias = Callable[[], object]


class Memory:
    """The spans of one call, and the steps that bring its results from any copies to their tensors."""

    __slots__ = ("has_copies", "inputs", "outputs", "steps", "written")

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], is_written: bool) -> None:
        """`is_written` is false for the root of a broadcast, whose output is only read."""
        self.steps: list[Step] = []
        self.written: list[Extent] = []
        self.has_copies = False
        self.outputs = [
            self._writable(tensor) if is_written else self._readable(tensor) for tensor in outputs
        ]
        self.inputs = [self._readable(tensor) for tensor in inputs]

    def _readable(self, tensor: Tensor) -> Span:
        span = _span(tensor)
        return span if span and not self._overlaps_written(span) else _span_of_copy(self._copy(tensor))

    def _writable(self, tensor: Tensor) -> Span:
        span = _span(tensor)
        if span and not self._overlaps_written(span):
            _, start, length = span
            if length:
                self.written.insert(bisect_left(self.written, (start, 0)), (start, start + length))
            return span
        if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
            raise DistBackendError("an expanded tensor cannot hold a result, as its elements share memory")
        copy = self._copy(tensor)
        # `data` has a version counter of its own, so autograd sees no more than with a contiguous tensor.
        self.steps.append(partial(_write_back, tensor.data, copy))
        return _span_of_copy(copy)

    def _copy(self, tensor: Tensor) -> Tensor:
        self.has_copies = True
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())

    def _overlaps_written(self, span: Span) -> bool:
        _, start, length = span
        before_end = bisect_left(self.written, (start + length, 0))
        return length > 0 and before_end > 0 and self.written[before_end - 1][1] > start


def _span(tensor: Tensor) -> Span | None:
    """The tensor's own bytes, if they are its values in order."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        layout = "a nested tensor" if tensor.is_nested else tensor.layout
        raise DistBackendError(f"this call takes dense tensors, not {layout}")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    storage, start, length = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
    if length and tensor.storage_offset() * tensor.itemsize + length > storage.nbytes():
        raise DistBackendError("the tensor reaches beyond its storage, which has been shrunk or freed")
    return storage, start, length


def storage_extents(tensors: Sequence[Tensor]) -> list[Extent]:
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]
    return [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]


def _span_of_copy(copy: Tensor) -> Span:
    return copy, copy.data_ptr(), copy.nbytes


def _write_back(tensor: Tensor, copy: Tensor) -> None:
    # Either may have been made in inference mode, which this thread need not be in.
    with torch.inference_mode():
        tensor.copy_(copy)
    _devices.synchronize(tensor.device)
