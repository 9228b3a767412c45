"""Attaches as a whole `ProcessGroup`: before PyTorch 2.16, and wherever a group can be reconfigured.

PyTorch's methods have default options and short forms, such as `allreduce(tensor, op)`, and so do these.
"""

# One method here serves all the overloads in PyTorch's stubs, and those of every version.
# mypy: disable-error-code="override,assignment"

from __future__ import annotations

from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ._calls import Calls
from ._native import Group
from ._work import Handle

_O = TypeVar("_O")
_Tensors: TypeAlias = Tensor | list[Tensor]
_Timeout: TypeAlias = timedelta | None


class ProcessGroup(dist.ProcessGroup):
    supports_reconfigure = False

    def __init__(self, calls: Calls, store: c10d.Store) -> None:
        # The constructor that takes a store cannot make a subclass.
        super().__init__(calls.rank(), calls.size())
        self._calls = calls
        self._store = store
        self._name = self._description = ""

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: _Timeout = None, *, op: Any = None
    ) -> Handle:
        if type(opts) is not c10d.AllreduceOptions:
            tensors, opts = (
                _listed(tensors),
                _options(c10d.AllreduceOptions, None, timeout, reduceOp=opts or op),
            )
        return self._calls.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Handle:
        return self._calls.allreduce_coalesced(tensors, _options(c10d.AllreduceCoalescedOptions, opts))

    def reduce(
        self, tensors: _Tensors, opts: Any = None, op: Any = None, timeout: _Timeout = None, *, root: int = 0
    ) -> Handle:
        opts = _options(c10d.ReduceOptions, opts, timeout, rootRank=opts or root, reduceOp=op)
        return self._calls.reduce(_listed(tensors), opts)

    def broadcast(
        self, tensors: _Tensors, opts: Any = None, timeout: _Timeout = None, *, root: int = 0
    ) -> Handle:
        opts = _options(c10d.BroadcastOptions, opts, timeout, rootRank=opts or root)
        return self._calls.broadcast(_listed(tensors), opts)

    def allgather(
        self, outputs: Any, inputs: _Tensors, opts: Any = None, *, timeout: _Timeout = None
    ) -> Handle:
        opts = _options(c10d.AllgatherOptions, opts, timeout or opts)
        return self._calls.allgather(_rows(outputs, inputs), _listed(inputs), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Handle:
        return self._calls.all_gather_single(output, input, _options(c10d.AllgatherOptions, opts))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Handle:
        return self._calls.allgather_coalesced(outputs, inputs, _options(c10d.AllgatherOptions, opts))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Handle:
        return self._calls.all_gather_single_coalesced(outputs, inputs, _options(c10d.AllgatherOptions, opts))

    def gather(
        self, outputs: Any, inputs: _Tensors, opts: Any = None, timeout: _Timeout = None, *, root: int = 0
    ) -> Handle:
        opts = _options(c10d.GatherOptions, opts, timeout, rootRank=opts or root)
        return self._calls.gather(_rows(outputs, inputs), _listed(inputs), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Handle:
        return self._calls.gather_single(output, input, _options(c10d.GatherOptions, opts))

    def scatter(
        self, outputs: _Tensors, inputs: Any, opts: Any = None, timeout: _Timeout = None, *, root: int = 0
    ) -> Handle:
        opts = _options(c10d.ScatterOptions, opts, timeout, rootRank=opts or root)
        return self._calls.scatter(_listed(outputs), _rows(inputs, outputs), opts)

    def reduce_scatter(
        self, outputs: _Tensors, inputs: Any, opts: Any = None, timeout: _Timeout = None, *, op: Any = None
    ) -> Handle:
        opts = _options(c10d.ReduceScatterOptions, opts, timeout, reduceOp=opts or op)
        return self._calls.reduce_scatter(_listed(outputs), _rows(inputs, outputs), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Handle:
        return self._calls.reduce_scatter_single(output, input, _options(c10d.ReduceScatterOptions, opts))

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Handle:
        opts = _options(c10d.ReduceScatterOptions, opts)
        return self._calls.reduce_scatter_single_coalesced(outputs, inputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Handle:
        return self._calls.alltoall(outputs, inputs, _options(c10d.AllToAllOptions, opts))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
        *,
        timeout: _Timeout = None,
    ) -> Handle:
        opts = _options(c10d.AllToAllOptions, opts, timeout or opts)
        return self._calls.all_to_all_single(
            output, input, list(output_split_sizes), list(input_split_sizes), opts
        )

    def barrier(self, opts: Any = None, *, timeout: _Timeout = None) -> Handle:
        return self._calls.barrier(_options(c10d.BarrierOptions, opts, timeout or opts))

    def monitored_barrier(self, timeout: _Timeout = None, wait_all_ranks: bool = False) -> None:
        self._calls.monitored_barrier(_options(c10d.BarrierOptions, None, timeout), wait_all_ranks)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Handle:
        return self._calls.send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Handle:
        return self._calls.recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Handle:
        return self._calls.recv_anysource(tensors, tag)

    # The names that these methods have in some of the versions.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # The group itself. PyTorch's own methods would look for a C++ backend.

    def split_group(
        self,
        ranks: list[int],
        timeout: _Timeout = None,
        *,
        group_name: str,
        group_desc: str | None = None,
        **_: object,
    ) -> ProcessGroup | None:
        if self.rank() not in ranks:
            return None
        timeout = timeout or self._calls.options._timeout
        group, members = self._calls.subgroup(ranks, timeout)
        store = c10d.PrefixStore(f"{group_name}/", self._store)
        child = attach(group, ranks.index(self.rank()), members, timeout, store)
        child._name, child._description = group_name, group_desc or f"{self._description}:split"
        return child

    def get_group_store(self) -> c10d.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._calls.set_timeout(timeout)

    def get_reconfigure_handle(self) -> str:
        return self._calls.get_reconfigure_handle()

    def reconfigure(self, opts: c10d.ReconfigureOptions) -> dist.Work:
        return self._calls.reconfigure(opts)

    def abort(self) -> None:
        self._calls.abort()

    def shutdown(self) -> None:
        self._calls.shutdown()

    def _get_backend(self, device: torch.device) -> Calls:
        return self._calls

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        # 2.15 attaches its flight recorder to the C++ backend of each device, before it lists the group.
        is_listed = self in dist.distributed_c10d._world.pg_map
        return (
            [torch.device(kind) for kind in dist.Backend.backend_capability["collectix"]] if is_listed else []
        )

    def _get_sequence_number_for_group(self) -> int:
        return self._calls._get_sequence_number_for_group()

    def getBackendName(self) -> str:
        return "collectix"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def attach(
    group: Group, rank: int, members: list[int], timeout: timedelta, store: c10d.Store
) -> ProcessGroup:
    return ProcessGroup(Calls(group, rank, members, timeout), store)


def _options(kind: type[_O], given: object, timeout: object = None, **fields: object) -> _O:
    """The options that were given, or else those of a short form, whose other arguments are the rest."""
    if isinstance(given, kind):
        return given
    options = kind()
    for name, value in {"timeout": timeout, **fields}.items():
        if value is not None:
            setattr(options, name, value)
    return options


def _listed(tensors: _Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _rows(lists: Any, own: _Tensors) -> list[list[Tensor]]:
    """A short form that takes this rank's tensor bare also takes one list in place of a list of lists."""
    return [lists] if isinstance(own, Tensor) else lists
