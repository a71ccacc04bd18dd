"""Makes a language model continue its prompts, one token at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphopt.errors import GraphoptError
from graphopt.generation.sampling import Sampling
from graphopt.ir.io.weights import Array
from graphopt.runtime.feeds import Signature
from graphopt.runtime.state import CACHE_POSITIONS, MASK, POSITIONS, State
from graphopt.runtime.tensors import to_numpy


def prompts_of(ids: Any) -> tuple[list[Array], bool]:
    """Returns each prompt, and whether they came as a batch."""
    ids = to_numpy(ids)
    is_batch = isinstance(ids, Sequence | np.ndarray) and len(ids) > 0 and np.ndim(ids[0]) > 0
    prompts = [np.asarray(to_numpy(prompt)) for prompt in (ids if is_batch else [ids])]
    if not all(x.ndim == 1 and x.size and x.dtype.kind in "iu" for x in prompts):
        raise GraphoptError("a prompt is a list of one or more token ids")
    return prompts, is_batch


class Decoder:
    def __init__(
        self,
        signature: Signature,
        new_state: Callable[[], State],
        feed: Mapping[str, Any],
    ) -> None:
        """`feed` has the inputs that are the same at each step."""
        self._new_state, self._feed, self._remembers = new_state, feed, bool(signature.states)
        supplied = {MASK, POSITIONS, CACHE_POSITIONS, *signature.states, *feed}
        left = {
            name: x for name, x in signature.ports.items() if x.required and name not in supplied
        }
        self._ids = "input_ids" if "input_ids" in left else next(iter(left), "")
        port = left.get(self._ids)
        if port is None or port.dtype is None or not port.dtype.is_integer():
            raise GraphoptError("the model has no input for token ids, so it cannot generate")
        self._id_type = port.dtype.numpy()

    def tokens(
        self,
        prompts: list[Array],
        count: int,
        sampling: Sampling,
        seed: int | None,
        stop: Collection[int],
    ) -> Iterator[Array]:
        """Yields a token for each prompt at a time. One that has stopped repeats its last.

        Only prompts of one length share a batch, since padding would enter a recurrent state.
        """
        randoms = np.random.default_rng(seed).spawn(len(prompts))
        batches = [
            [n for n, prompt in enumerate(prompts) if len(prompt) == length]
            for length in dict.fromkeys(map(len, prompts))
        ]
        states = [self._new_state() for _ in batches]
        unread = [np.stack([prompts[n] for n in batch]) for batch in batches]
        last, stopped = np.zeros(len(prompts), np.int64), np.zeros(len(prompts), bool)
        for _ in range(count):
            for number, (batch, state) in enumerate(zip(batches, states)):
                if stopped[batch].all():
                    continue
                for n, logits in zip(batch, self._logits(state, unread[number])):
                    last[n] = last[n] if stopped[n] else sampling.pick(logits, randoms[n])
                known = [] if self._remembers else [unread[number].astype(np.int64)]
                unread[number] = np.concatenate([*known, last[batch, None]], 1)
            stopped = np.isin(last, list(stop))
            yield last.copy()
            if stopped.all():
                return

    def _logits(self, state: State, ids: Array) -> Array:
        if not self._remembers:  # With no cache, the model reads the whole text again.
            state.reset()
        outputs = state.run({self._ids: ids.astype(self._id_type), **self._feed})
        scores: Any = outputs.get("logits", next(iter(outputs.values()), None))
        if getattr(scores, "ndim", 0) not in (2, 3):
            raise GraphoptError("the model has no output of scores, so it cannot generate")
        return to_numpy(scores[:, -1] if scores.ndim == 3 else scores).astype(np.float32)
