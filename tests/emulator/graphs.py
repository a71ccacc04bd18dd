"""Captures and replays as a HIP graph does.

A capture runs nothing. It records each launch and copy with the addresses and sizes that it has
then, and keeps no tensor alive. A replay repeats exactly those, whatever Python has done since.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .errors import CaptureFault
from .native import extent

_HOST_READS = frozenset(
    {
        *("__array__", "__bool__", "__float__", "__index__", "__int__", "__repr__", "cpu"),
        *("equal", "item", "nonzero", "numpy", "tolist"),
    }
)
_ONLY_ALLOCATE = ("empty", "new_empty")


class _Thread(threading.local):
    graph: Graph | None = None


_THREAD = _Thread()


def capturing() -> Graph | None:
    """The graph that this thread is recording. It stands for torch's current stream."""
    return _THREAD.graph


class Graph:
    def __init__(self, *, has_pool: bool = False) -> None:
        """With a pool, as `torch.cuda.graph` gives one, a capture may allocate what it then owns."""
        self._pool: list[Any] | None = [] if has_pool else None
        self._nodes: list[tuple[Callable[..., object], Any]] = []

    def __len__(self) -> int:
        return len(self._nodes)

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        if _THREAD.graph is not None:
            raise CaptureFault("a capture begins inside another")
        _THREAD.graph = self
        try:
            with _NoHostReads(), _Recorder(self):
                yield self
        finally:
            _THREAD.graph = None

    def record(self, function: Callable[..., object], *arguments: Any) -> None:
        self._nodes.append((function, tree_map_only(torch.Tensor, _Place, arguments)))

    def replay(self) -> None:
        if _THREAD.graph is not None:
            raise CaptureFault("a graph is replayed inside a capture")
        for function, arguments in self._nodes:
            function(*tree_map_only(_Place, _Place.tensor, arguments))

    def own(self, made: Any, operator: object) -> None:
        if self._pool is None:
            raise CaptureFault(f"{operator} allocates memory during a capture")
        self._pool.append(made)


class _Place:
    """Where a tensor lay."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._owner = StorageWeakRef(tensor.untyped_storage())
        self._address, self._bytes = tensor.data_ptr(), extent(tensor)
        self._dtype, self._shape, self._strides = tensor.dtype, tensor.shape, tensor.stride()

    def tensor(self) -> torch.Tensor:
        if not self._bytes:
            return torch.empty(self._shape, dtype=self._dtype)
        if self._owner.expired():
            raise CaptureFault(f"a replay touches {self._bytes} bytes that have been freed")
        memory = (ctypes.c_char * self._bytes).from_address(self._address)
        return torch.frombuffer(memory, dtype=self._dtype).as_strided(self._shape, self._strides)


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        if function.__name__ in _HOST_READS:
            raise CaptureFault(f"the host reads a tensor during a capture, by {function.__name__}")
        return function(*args, **named or {})


class _Recorder(TorchDispatchMode):
    """Lets views through, and records whatever else torch would run on the device."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self._graph.record(partial(_call, op), args, kwargs)
            return kwargs.get("out", args[0])
        made = op(*args, **kwargs)
        if not all(map(torch.is_tensor, tree_leaves(made))):
            raise CaptureFault(f"the host reads a tensor during a capture, by {op}")
        self._graph.own(made, op)
        if not op.__name__.startswith(_ONLY_ALLOCATE):
            self._graph.record(partial(_call_into, op), made, args, kwargs)
        with _disable_current_modes():  # Until a replay, it holds nothing of use.
            for tensor in tree_leaves(made):
                tensor.untyped_storage().fill_(0xFF)
        return made


def _call(op: Any, args: Any, kwargs: Any) -> None:
    op(*args, **kwargs)


def _call_into(op: Any, made: Any, args: Any, kwargs: Any) -> None:
    for place, value in zip(tree_leaves(made), tree_leaves(op(*args, **kwargs))):
        place.copy_(value)
