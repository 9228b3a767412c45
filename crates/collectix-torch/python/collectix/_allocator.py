"""Tensors that the ranks of a host read in place.

FSDP asks for a new tensor for every collective, and new shared memory is slow until every peer has mapped it.
So the memory of a freed tensor is kept for the next one of about its size.
"""

import ctypes
import weakref
from collections import defaultdict, deque

import torch
from torch import Tensor

from ._native import Block, Group

# A shorter buffer is not shared anyway.
_LEAST_BYTES = 16 << 10
_SPARES_PER_SIZE = 4


class Allocator:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._spares: dict[int, deque[Block]] = defaultdict(lambda: deque(maxlen=_SPARES_PER_SIZE))

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        """A tensor of `size` elements, whose values are unspecified."""
        length = size * dtype.itemsize
        if length < _LEAST_BYTES:
            return torch.empty(size, dtype=dtype, device="cpu")
        # A page takes up memory only once it is used, so rounding up to a power of two costs little.
        capacity = 1 << (length - 1).bit_length()
        spares = self._spares[capacity]
        try:
            block = spares.pop()
        except IndexError:
            block = self._group.alloc(capacity)
        memory = (ctypes.c_byte * capacity).from_address(block.address)
        # The tensor's storage keeps `memory` alive, and this keeps the block until then.
        weakref.finalize(memory, spares.append, block).atexit = False
        return torch.frombuffer(memory, dtype=dtype, count=size)
