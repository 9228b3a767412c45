"""PyTorch's element types and operators as ours."""

from typing import TypeAlias

import torch
from torch.distributed import DistBackendError, ReduceOp

from ._native import Operator

Op: TypeAlias = "ReduceOp | ReduceOp.RedOpType"

_DTYPES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.uint16: "u16",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex_f32",
    torch.complex128: "complex_f64",
}


def carrier(dtype: torch.dtype) -> str:
    """Our name for the type, or else for an integer of its width, which serves to move it."""
    return _DTYPES.get(dtype) or f"u{8 * dtype.itemsize}"


def operator(op: Op, dtype: torch.dtype) -> Operator:
    if dtype not in _DTYPES:
        raise DistBackendError(f"collectix can move tensors of {dtype}, but cannot reduce them")
    if not isinstance(op, ReduceOp):
        return Operator(op.name)
    name = op.op.name
    return Operator(name, float(op.factor)) if name == "PREMUL_SUM" else Operator(name)
