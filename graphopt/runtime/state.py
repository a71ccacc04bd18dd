"""Keeps a model's state between calls, where its backend left it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphopt.errors import GraphoptError, quote
from graphopt.runtime.feeds import Signature
from graphopt.runtime.tensors import is_torch, to_numpy

MASK, POSITIONS, CACHE_POSITIONS = "attention_mask", "position_ids", "cache_position"
RunStep = Callable[[Mapping[str, Any]], dict[str, Any]]
"""Runs the model, and may write each present over its past."""


class State:
    """Supplies the pasts, and the mask and the positions that go with them."""

    def __init__(self, signature: Signature, step: RunStep) -> None:
        self._signature, self._pairs, self._step = signature, signature.states, step
        self._ports = signature.ports
        self.values: dict[str, Any] = {}
        self._seen: Any = None
        """This says, for each sequence and each token so far, whether it counts."""

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the outputs besides the presents."""
        feed = dict(feed)
        batch, length = self._extent(feed)
        seen = self._complete(feed, batch, length)
        pasts = self.values or {name: self._blank(name, feed, batch) for name in self._pairs}
        outputs = self._step(self._signature.validate(feed | pasts))
        self.values = {past: outputs[present] for past, present in self._pairs.items()}
        self._seen = seen
        return {name: x for name, x in outputs.items() if name not in self._pairs.values()}

    def reset(self, sequences: Iterable[int] | None = None) -> None:
        if sequences is None or self._seen is None:
            self.values, self._seen = {}, None
            return
        chosen, batch = list(sequences), len(self._seen)
        if not all(isinstance(x, int | np.integer) and 0 <= x < batch for x in chosen):
            raise GraphoptError(f"the sequences are numbered from 0 to {batch - 1}")
        grows = any(self._dynamic_axes(name)[1:] for name in self._pairs)
        if grows and not {MASK, POSITIONS} <= self._ports.keys():
            raise GraphoptError(
                f"one sequence can leave a cache only with the inputs {MASK} and {POSITIONS}"
            )
        self._seen[chosen] = False
        for name, value in self.values.items():
            value = self.values[name] = value if is_torch(value) else value.copy()
            value[(slice(None),) * self._batch_axis(name) + (chosen,)] = 0

    def _extent(self, feed: Mapping[str, Any]) -> tuple[int, int]:
        """Returns the sequences and the new tokens, by the first input that is no mask."""
        shapes = (np.shape(feed[x]) for x in self._ports if x in feed and x != MASK)
        first: tuple[int, ...] = next(filter(None, shapes), ())
        batch, length, *_ = (*first, 1, 1)
        if self._seen is not None and batch != len(self._seen):
            raise GraphoptError(
                f"the state is that of {len(self._seen)} sequences, not {batch}; call reset() first"
            )
        return batch, length

    def _complete(self, feed: dict[str, Any], batch: int, length: int) -> Any:
        """Adds what the feed lacks. A mask may cover all tokens so far, or only the new ones."""
        before = np.zeros((batch, 0), bool) if self._seen is None else self._seen
        if not {MASK, POSITIONS, CACHE_POSITIONS} & self._ports.keys():
            return before
        given = np.asarray(to_numpy(feed.get(MASK, ()))) != 0
        new = given if given.ndim == 2 and len(given) == batch else np.ones((batch, length), bool)
        seen = np.concatenate([before, new], 1) if new.shape[1] == length else new
        positions = np.maximum(seen.cumsum(1) - 1, 0)[:, seen.shape[1] - length :]
        if MASK in self._ports and len(self._ports[MASK].shape or ()) == 2 and given.ndim <= 2:
            grows = any(self._dynamic_axes(name)[1:] for name in self._pairs)
            feed[MASK] = self._typed(MASK, seen if grows else new)
        if POSITIONS in self._ports and POSITIONS not in feed:
            sections = [x if isinstance(x, int) else 1 for x in self._ports[POSITIONS].shape or ()]
            positions = np.broadcast_to(positions, (*sections[:-2], batch, length))
            feed[POSITIONS] = self._typed(POSITIONS, positions)
        if CACHE_POSITIONS in self._ports and CACHE_POSITIONS not in feed:
            feed[CACHE_POSITIONS] = self._typed(
                CACHE_POSITIONS, before.shape[1] + np.arange(length)
            )
        return seen

    def _typed(self, name: str, values: Any) -> Any:
        dtype = self._ports[name].dtype
        return values.astype(dtype.numpy() if dtype else np.int64)

    def _batch_axis(self, name: str) -> int:
        batches = {x.shape[0] for n, x in self._ports.items() if x.shape and n not in self._pairs}
        shape = self._ports[name].shape or ()
        return next((n for n, x in enumerate(shape) if isinstance(x, str) and x in batches), 0)

    def _dynamic_axes(self, name: str) -> list[int]:
        """Returns the batch's axis, whether or not it is dynamic, and then the dynamic ones."""
        shape, batch = self._ports[name].shape or (), self._batch_axis(name)
        return [batch, *(n for n, x in enumerate(shape) if n != batch and not isinstance(x, int))]

    def _blank(self, name: str, feed: Mapping[str, Any], batch: int) -> Any:
        """Returns a state of zeros.

        A dynamic size that no other input has is the one that grows.
        """
        named = {
            size: actual
            for other, port in self._ports.items()
            if other in feed and other != MASK
            for size, actual in zip(port.shape or (), np.shape(feed[other]))
            if isinstance(size, str)
        }
        sizes = [x if isinstance(x, int) else named.get(x) for x in self._ports[name].shape or ()]  # type: ignore[arg-type]
        if sizes and sizes[axis := self._batch_axis(name)] is None:
            sizes[axis] = batch
        if sizes.count(None) > 1:
            raise GraphoptError(f"the shape of an empty {quote(name)} is unknown; give its sizes")
        return self._typed(name, np.zeros([size or 0 for size in sizes]))
