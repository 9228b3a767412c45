"""The methods that PyTorch calls on a backend. Ranks here are ranks of the group."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError

from ._arithmetic import operator
from ._member import Member, Part
from ._native import Group, Operation
from ._refusal import collective
from ._roll_call import RollCall
from ._work import Work

_T = TypeVar("_T")


class Backend(c10d.Backend):
    def __init__(self, group: Group, rank: int, members: list[int], timeout: timedelta) -> None:
        """`members` are PyTorch's global ranks."""
        super().__init__(rank, len(members))
        self._member = Member(group, timeout)
        self._rank = rank
        self._members = members

    # In place

    @collective
    def allreduce(self, tensors: list[Tensor], opts: c10d.AllreduceOptions) -> Work:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._member.all_reduce_sparse(tensor, opts.reduceOp, opts.timeout)
        operation = Operation("all_reduce", op=operator(opts.reduceOp, tensor.dtype))
        return self._member.collective(operation, [], tensors, opts.timeout)

    allreduce_sparse = allreduce

    @collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: c10d.AllreduceCoalescedOptions) -> Work:
        parts: list[Part] = [
            (
                Operation("all_reduce", coalesced=True, op=operator(opts.reduceOp, dtype)),
                [],
                _pick(tensors, alike),
            )
            for dtype, alike in _by_dtype(tensors)
        ]
        return self._member.coalesced(parts, tensors, opts.timeout)

    @collective
    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> Work:
        root = self._peer(opts.rootRank)
        operation = Operation("reduce", op=operator(opts.reduceOp, _only(tensors).dtype), root=root)
        return self._member.collective(operation, [], tensors, opts.timeout)

    @collective
    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> Work:
        root = self._peer(opts.rootRank)
        operation = Operation("broadcast", root=root)
        return self._member.collective(operation, [], [_only(tensors)], opts.timeout, root != self._rank)

    # Gathering

    @collective
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> Work:
        parts = self._one_per_rank(_only(outputs))
        return self._member.collective(
            Operation("all_gather", lengths=_uneven(parts)), [_only(inputs)], parts, opts.timeout
        )

    @collective
    def all_gather_single(self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions) -> Work:
        return self._member.collective(Operation("all_gather"), [input], [output], opts.timeout)

    @collective
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> Work:
        for row in self._one_per_rank(outputs):
            _require_lengths(row, _lengths(inputs))
        parts = [
            (Operation("all_gather"), _pick(inputs, alike), _chain(_pick(row, alike) for row in outputs))
            for _, alike in _by_dtype(inputs)
        ]
        return self._member.coalesced(parts, _chain(outputs), opts.timeout)

    @collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllgatherOptions
    ) -> Work:
        _require_lengths(outputs, [length * len(self._members) for length in _lengths(inputs)])
        parts = [
            (Operation("all_gather", coalesced=True), _pick(inputs, alike), _pick(outputs, alike))
            for _, alike in _by_dtype(inputs)
        ]
        return self._member.coalesced(parts, outputs, opts.timeout)

    @collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.GatherOptions) -> Work:
        root = self._peer(opts.rootRank)
        parts = self._equal_parts(outputs, _only(inputs)) if root == self._rank else []
        return self._member.collective(Operation("gather", root=root), [_only(inputs)], parts, opts.timeout)

    @collective
    def gather_single(self, output: Tensor, input: Tensor, opts: c10d.GatherOptions) -> Work:
        root = self._peer(opts.rootRank)
        outputs = [output] if root == self._rank else []
        return self._member.collective(Operation("gather", root=root), [input], outputs, opts.timeout)

    # Scattering

    @collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ScatterOptions) -> Work:
        root = self._peer(opts.rootRank)
        parts = self._equal_parts(inputs, _only(outputs)) if root == self._rank else []
        return self._member.collective(Operation("scatter", root=root), parts, [_only(outputs)], opts.timeout)

    @collective
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ReduceScatterOptions
    ) -> Work:
        parts = self._one_per_rank(_only(inputs))
        operation = Operation(
            "reduce_scatter", op=operator(opts.reduceOp, _only(outputs).dtype), lengths=_uneven(parts)
        )
        return self._member.collective(operation, parts, outputs, opts.timeout)

    @collective
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions) -> Work:
        operation = Operation("reduce_scatter", op=operator(opts.reduceOp, output.dtype))
        return self._member.collective(operation, [input], [output], opts.timeout)

    @collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.ReduceScatterOptions
    ) -> Work:
        _require_lengths(inputs, [length * len(self._members) for length in _lengths(outputs)])
        parts = [
            (
                Operation("reduce_scatter", coalesced=True, op=operator(opts.reduceOp, dtype)),
                _pick(inputs, alike),
                _pick(outputs, alike),
            )
            for dtype, alike in _by_dtype(inputs)
        ]
        return self._member.coalesced(parts, outputs, opts.timeout)

    # All to all. Even parts take the uneven form too, since another rank's may not be even.

    @collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllToAllOptions) -> Work:
        operation = Operation("all_to_all", lengths=_lengths(inputs), received=_lengths(outputs))
        return self._member.collective(operation, inputs, outputs, opts.timeout)

    @collective
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: c10d.AllToAllOptions,
    ) -> Work:
        operation = Operation(
            "all_to_all",
            lengths=self._split(input, input_splits),
            received=self._split(output, output_splits),
        )
        return self._member.collective(operation, [input], [output], opts.timeout)

    # Point to point

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._member.transfer(Operation.send(self._peer(peer), _tag(tag)), [_only(tensors)], [])

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._member.transfer(Operation.recv(self._peer(peer), _tag(tag)), [], [_only(tensors)])

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._member.transfer(Operation.recv(None, _tag(tag)), [], [_only(tensors)])

    # Barriers

    @collective
    def barrier(self, opts: c10d.BarrierOptions) -> Work:
        return self._member.barrier(opts.timeout)

    def monitored_barrier(self, opts: c10d.BarrierOptions, wait_all_ranks: bool) -> None:
        timeout = opts.timeout if opts.timeout >= timedelta(0) else self._member.timeout
        roll_call = RollCall(self._member.group(), self._members, timeout, wait_all_ranks)
        if self._rank == 0:
            roll_call.hold()
        else:
            roll_call.answer(self._rank, self._member.timeout)

    # Groups from groups. Only the new members take part, and nothing is sent.

    supports_splitting = True
    supports_shrinking = True

    def subgroup(self, ranks: list[int], timeout: timedelta) -> Backend:
        group = self._member.group().subgroup(ranks)
        return Backend(group, ranks.index(self._rank), _pick(self._members, ranks), timeout)

    def split(self, store: c10d.Store, ranks: list[int], opts: c10d.Backend.Options) -> Backend | None:
        return self.subgroup(ranks, opts._timeout) if self._rank in ranks else None

    def shrink(
        self, excluded: list[int], flags: int = 0, opts: c10d.Backend.Options | None = None
    ) -> Backend:
        survivors = [rank for rank in range(len(self._members)) if rank not in excluded]
        return self.subgroup(survivors, opts._timeout if opts else self._member.timeout)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank has no part in making a group that it is not in."""

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """Links open on first use."""

    # The group itself

    def getBackendName(self) -> str:
        return "collectix"

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options("collectix", self._member.timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(timeout)

    def abort(self) -> None:
        self._member.abort()

    def shutdown(self) -> None:
        self._member.leave()

    def _get_sequence_number_for_group(self) -> int:
        return self._member.collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    # Arguments

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < len(self._members):
            raise DistBackendError(f"there is no rank {rank} in a group of {len(self._members)}")
        return rank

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


def _only(items: list[_T]) -> _T:
    if len(items) != 1:
        raise DistBackendError(
            f"a rank passes one tensor, or one list of them, and this one passed {len(items)}"
        )
    return items[0]


def _pick(items: Sequence[_T], positions: list[int]) -> list[_T]:
    return [items[position] for position in positions]


def _chain(lists: Iterable[list[_T]]) -> list[_T]:
    return [item for items in lists for item in items]


def _by_dtype(tensors: list[Tensor]) -> Iterable[tuple[torch.dtype, list[int]]]:
    """The positions of each dtype, for which a coalesced call makes one collective."""
    if not tensors:
        raise DistBackendError("a coalesced call needs at least one tensor")
    positions: dict[torch.dtype, list[int]] = {}
    for position, tensor in enumerate(tensors):
        positions.setdefault(tensor.dtype, []).append(position)
    return positions.items()


def _tag(tag: int) -> int:
    if tag < 0:
        raise DistBackendError(f"the tag is {tag}, and must not be negative")
    return tag


def _lengths(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _uneven(parts: list[Tensor]) -> list[int] | None:
    lengths = _lengths(parts)
    return lengths if len(set(lengths)) > 1 else None


def _require_lengths(tensors: list[Tensor], needed: list[int]) -> None:
    if _lengths(tensors) != needed:
        raise DistBackendError(f"the tensors have {_lengths(tensors)} elements, but must have {needed}")
