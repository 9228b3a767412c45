from datetime import timedelta
from typing import TypeAlias, final

from torch._C._distributed_c10d import Store

_Span: TypeAlias = tuple[object, int, int]

@final
class Line:
    def __new__(cls, file: str, number: int) -> Line: ...

@final
class Stream:
    @staticmethod
    def hip(ordinal: int, handle: int) -> Stream: ...
    @staticmethod
    def cuda(ordinal: int, handle: int) -> Stream: ...

@final
class Operator:
    def __new__(cls, name: str, factor: float = 1.0) -> Operator: ...

class Operation:
    def __init__(
        self,
        name: str,
        *,
        op: Operator | None = None,
        root: int = 0,
        lengths: list[int] | None = None,
        received: list[int] | None = None,
        coalesced: bool = False,
    ) -> None: ...
    @staticmethod
    def send(peer: int, tag: int) -> Operation: ...
    @staticmethod
    def recv(peer: int | None, tag: int) -> Operation: ...

@final
class Call:
    def check(self) -> None: ...
    def wait(self, timeout: timedelta | None = None) -> bool: ...
    def sender(self) -> int | None: ...
    def rows(self) -> tuple[bytearray, bytearray]: ...

@final
class Group:
    @staticmethod
    def join(store: Store, rank: int, size: int, timeout: timedelta, legend: str) -> Group: ...
    def subgroup(self, ranks: list[int]) -> Group: ...
    def with_timeout(self, timeout: timedelta) -> Group: ...
    def abort(self) -> None: ...
    def start(
        self,
        operation: Operation,
        dtype: str,
        inputs: list[_Span],
        outputs: list[_Span],
        stream: Stream | None,
        line: Line,
    ) -> Call: ...
    def start_sparse(
        self, op: Operator, dtype: str, shape: list[int], indices: bytes, values: bytes, line: Line
    ) -> Call: ...

@final
class Inbox:
    def watch(self, call: Call, key: int) -> None: ...
    def next(self, timeout: timedelta) -> int | None: ...
    def rouse(self) -> None: ...

def count_interrupts(start: bool) -> int: ...
