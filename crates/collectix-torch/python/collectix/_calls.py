"""The methods that PyTorch calls on a backend. Ranks here are ranks of the group."""

import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError

from . import _exit, _several, _sparse
from ._allocator import Allocator
from ._native import Call, Group
from ._refusal import may_refuse
from ._roll_call import RollCall
from ._work import Handle, Work, work_for

_T = TypeVar("_T")


class Calls:
    """They have the names and the arguments of PyTorch's `Backend`, whichever way the group is attached."""

    supports_splitting = True
    supports_coalescing = False
    supports_shrinking = False
    # Whether a subgroup is made from this group, rather than by joining through the store.
    shares_links = True

    def __init__(self, group: Group, rank: int, members: list[int], timeout: timedelta) -> None:
        """`members` are PyTorch's global ranks."""
        self._group = group
        self._rank = rank
        self._members = members
        self._timeout = timeout
        self._allocator = Allocator(group)
        _exit.leave_at_exit(self)

    # Memory

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return torch.device(device).type == "cpu"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if not self.supports_tensor_alloc(device):
            raise DistBackendError(f"collectix allocates tensors only on the CPU, and not on {device}")
        return self._allocator.empty(size, dtype)

    # In place

    def allreduce(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> Handle:
        if len(tensors) != 1 or tensors[0].is_sparse:
            return self._allreduce_unusual(tensors, opts)
        return work_for(self._group.collective("all_reduce", (), tensors, opts), tensors)

    allreduce_sparse = allreduce

    def average_compressed(self, tensor: Tensor, codec: str) -> Work:
        """For the hooks in `collectix.ddp`. PyTorch has no such call."""
        opts = c10d.AllreduceOptions()
        opts.reduceOp = c10d.ReduceOp.AVG
        return Work(self._group.collective("all_reduce", (), [tensor], opts, codec=codec), [tensor])

    @may_refuse
    def _allreduce_unusual(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> Handle:
        if len(tensors) != 1:
            return work_for(_several.all_reduce(self._group, tensors, opts), tensors)
        return work_for(_sparse.all_reduce(self._group, tensors[0], tensors, opts), tensors)

    @may_refuse
    def allreduce_coalesced(self, tensors: list[Tensor], opts: c10d.AllreduceCoalescedOptions) -> Handle:
        calls = [
            self._group.collective("all_reduce", (), _pick(tensors, alike), opts, coalesced=True)
            for alike in _by_dtype(tensors)
        ]
        return _as_one(calls, tensors)

    @may_refuse
    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> Handle:
        return work_for(self._group.collective("reduce", (), [_only(tensors)], opts), tensors)

    @may_refuse
    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> Handle:
        if len(tensors) != 1:
            return work_for(_several.broadcast(self._group, tensors, opts), tensors)
        return work_for(self._group.collective("broadcast", (), tensors, opts), tensors)

    # Gathering

    @may_refuse
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> Handle:
        if len(inputs) != 1:
            return work_for(
                _several.all_gather(self._group, self.size(), outputs, inputs, opts), _chain(outputs)
            )
        parts = self._one_per_rank(_only(outputs))
        return work_for(
            self._group.collective("all_gather", inputs, parts, opts, lengths=_uneven(parts)), parts
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions) -> Handle:
        return work_for(self._group.collective("all_gather", [input], [output], opts), [output])

    @may_refuse
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> Handle:
        for row in self._one_per_rank(outputs):
            _require_lengths(row, _lengths(inputs))
        calls = [
            self._group.collective(
                "all_gather", _pick(inputs, alike), _chain(_pick(row, alike) for row in outputs), opts
            )
            for alike in _by_dtype(inputs)
        ]
        return _as_one(calls, _chain(outputs))

    @may_refuse
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> Handle:
        _require_lengths(outputs, [length * self.size() for length in _lengths(inputs)])
        return self._coalesced("all_gather", inputs, outputs, opts)

    @may_refuse
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.GatherOptions) -> Handle:
        parts = self._equal_parts(outputs, _only(inputs)) if opts.rootRank == self._rank else []
        return work_for(self._group.collective("gather", [_only(inputs)], parts, opts), parts)

    def gather_single(self, output: Tensor, input: Tensor, opts: c10d.GatherOptions) -> Handle:
        outputs = [output] if opts.rootRank == self._rank else []
        return work_for(self._group.collective("gather", [input], outputs, opts), outputs)

    # Scattering

    @may_refuse
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ScatterOptions) -> Handle:
        parts = self._equal_parts(inputs, _only(outputs)) if opts.rootRank == self._rank else []
        return work_for(self._group.collective("scatter", parts, [_only(outputs)], opts), outputs)

    @may_refuse
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ReduceScatterOptions
    ) -> Handle:
        parts = self._one_per_rank(_only(inputs))
        call = self._group.collective("reduce_scatter", parts, [_only(outputs)], opts, lengths=_uneven(parts))
        return work_for(call, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions) -> Handle:
        return work_for(self._group.collective("reduce_scatter", [input], [output], opts), [output])

    @may_refuse
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.ReduceScatterOptions
    ) -> Handle:
        _require_lengths(inputs, [length * self.size() for length in _lengths(outputs)])
        return self._coalesced("reduce_scatter", inputs, outputs, opts)

    # All to all. Even parts take the uneven form too, since another rank's may not be even.

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllToAllOptions) -> Handle:
        sent, received = _lengths(inputs), _lengths(outputs)
        return work_for(
            self._group.collective("all_to_all", inputs, outputs, opts, lengths=sent, received=received),
            outputs,
        )

    @may_refuse
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: c10d.AllToAllOptions,
    ) -> Handle:
        sent, received = self._split(input, input_splits), self._split(output, output_splits)
        call = self._group.collective("all_to_all", [input], [output], opts, lengths=sent, received=received)
        return work_for(call, [output])

    # Point to point

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Handle:
        return work_for(self._group.send([_only(tensors)], peer, tag), tensors)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Handle:
        return work_for(self._group.recv([_only(tensors)], peer, tag), tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Handle:
        return work_for(self._group.recv([_only(tensors)], None, tag), tensors)

    # Barriers

    def barrier(self, opts: c10d.BarrierOptions) -> Handle:
        return work_for(self._group.collective("barrier", (), (), opts), [])

    def monitored_barrier(self, opts: c10d.BarrierOptions, wait_all_ranks: bool) -> None:
        timeout = opts.timeout if opts.timeout >= timedelta(0) else self._timeout
        roll_call = RollCall(self._group, self._members, timeout, wait_all_ranks)
        if self._rank == 0:
            roll_call.hold()
        else:
            roll_call.answer(self._rank, self._timeout)

    # Groups from groups. Only the new members take part, and nothing is sent.

    def subgroup(self, ranks: list[int], timeout: timedelta) -> tuple[Group, list[int]]:
        """The group of these ranks, and their global ranks."""
        return self._group.subgroup(ranks, timeout), _pick(self._members, ranks)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank has no part in making a group that it is not in."""

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """Links open on first use."""

    # The group itself

    def name(self) -> str:
        return "collectix"

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self._members)

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options("collectix", self._timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)
        self._timeout = timeout

    def get_reconfigure_handle(self) -> str:
        raise _cannot_reconfigure()

    def reconfigure(self, opts: "c10d.ReconfigureOptions") -> c10d.Work:
        raise _cannot_reconfigure()

    def abort(self) -> None:
        self._group.abort()

    def shutdown(self) -> None:
        self._group.leave(_exit.patience())

    def _get_sequence_number_for_group(self) -> int:
        return self._group.collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    # Arguments

    def _coalesced(self, name: str, inputs: list[Tensor], outputs: list[Tensor], opts: object) -> Handle:
        calls = [
            self._group.collective(name, _pick(inputs, alike), _pick(outputs, alike), opts, coalesced=True)
            for alike in _by_dtype(inputs)
        ]
        return _as_one(calls, outputs)

    def _one_per_rank(self, items: list[_T]) -> list[_T]:
        if len(items) != len(self._members):
            raise DistBackendError(f"the list has {len(items)} entries for {len(self._members)} ranks")
        return items

    def _equal_parts(self, lists: list[list[Tensor]], own: Tensor) -> list[Tensor]:
        parts = self._one_per_rank(_only(lists))
        _require_lengths(parts, [own.numel()] * len(parts))
        return parts

    def _split(self, tensor: Tensor, splits: list[int]) -> list[int]:
        """The elements for each rank, from the rows for each."""
        rows, size = len(tensor) if tensor.dim() else 1, len(self._members)
        if not splits and rows % size:
            raise DistBackendError(f"{rows} rows do not divide among {size} ranks")
        if splits and (sum(splits) != rows or min(splits) < 0):
            raise DistBackendError(f"{rows} rows cannot be split into {splits}")
        width = math.prod(tensor.shape[1:])
        return [split * width for split in splits or [rows // size] * size]


def _cannot_reconfigure() -> DistBackendError:
    remedy = "only a default group from init_process_group(enable_reconfigure=True) can be reconfigured"
    if not hasattr(c10d._DistributedBackendOptions, "enable_reconfigure"):
        remedy += f", and PyTorch {torch.__version__} lacks that argument: use 2.14 or later"
    return DistBackendError(remedy)


def _as_one(calls: list[Call], outputs: list[Tensor]) -> Handle:
    calls[-1].include(calls[:-1])
    return work_for(calls[-1], outputs)


def _only(items: list[_T]) -> _T:
    if len(items) != 1:
        raise DistBackendError(
            f"this call takes one tensor, or one list of them, and this rank passed {len(items)}"
        )
    return items[0]


def _pick(items: Sequence[_T], positions: list[int]) -> list[_T]:
    return [items[position] for position in positions]


def _chain(lists: Iterable[list[_T]]) -> list[_T]:
    return [item for items in lists for item in items]


def _by_dtype(tensors: list[Tensor]) -> Iterable[list[int]]:
    """The positions of each dtype, for which a coalesced call makes one collective."""
    if not tensors:
        raise DistBackendError("a coalesced call needs at least one tensor")
    positions: dict[torch.dtype, list[int]] = {}
    for position, tensor in enumerate(tensors):
        positions.setdefault(tensor.dtype, []).append(position)
    return positions.values()


def _lengths(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _uneven(parts: list[Tensor]) -> list[int] | None:
    lengths = _lengths(parts)
    return lengths if len(set(lengths)) > 1 else None


def _require_lengths(tensors: list[Tensor], needed: list[int]) -> None:
    if _lengths(tensors) != needed:
        raise DistBackendError(f"the tensors have {_lengths(tensors)} elements, but must have {needed}")
