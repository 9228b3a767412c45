"""All-reduce of COO tensors. The sparse dimensions become row numbers, and the rest a row."""

import ctypes
import math
from functools import partial

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from . import _devices
from ._native import Call, Group


def all_reduce(group: Group, tensor: Tensor, outputs: list[Tensor], opts: object) -> Call:
    """Starts a call that puts its result in each of the outputs."""
    table, row = tensor.shape[: tensor.sparse_dim()], tensor.shape[tensor.sparse_dim() :]
    if math.prod(table) >= 2**63:
        raise DistBackendError(f"a sparse tensor of shape {list(tensor.shape)} has too many rows to number")
    rows = (tensor._indices().cpu() * _strides(table)).sum(0)
    shape = [*table, math.prod(row)]
    call = group.all_reduce_sparse(tensor.dtype, shape, _to_bytes(rows), _to_bytes(tensor._values()), opts)
    for output in outputs:
        group.then(call, partial(_store, output), [])
    return call


def _store(tensor: Tensor, call: Call) -> None:
    table, row = tensor.shape[: tensor.sparse_dim()], tensor.shape[tensor.sparse_dim() :]
    row_bytes, value_bytes = call.rows()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        rows = _from_bytes(row_bytes, torch.int64)
        indices = rows // _strides(table) % _column(list(table))
        values = _from_bytes(value_bytes, tensor.dtype).view(len(rows), *row)
        total = torch.sparse_coo_tensor(
            indices, values, tensor.shape, device=tensor.device, check_invariants=False, is_coalesced=True
        )
        tensor.copy_(total)
    _devices.synchronize(tensor.device)


def _strides(table: torch.Size) -> Tensor:
    return _column([math.prod(table[dim + 1 :]) for dim in range(len(table))])


def _column(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").unsqueeze(1)


def _to_bytes(tensor: Tensor) -> bytes:
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    # `string_at` takes no length beyond 2 GiB, and `numpy` may be missing.
    return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else b""


def _from_bytes(data: bytearray, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
