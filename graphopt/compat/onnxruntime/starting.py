"""Makes a session's model ready: from the cache, or else by optimizing and compiling it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from graphopt.accuracy.screening import screened
from graphopt.cache.entries import Cache
from graphopt.cache.keys import key_of
from graphopt.compat.onnxruntime.description import Description, describe
from graphopt.compiler import Settings, announce_fallbacks, optimize_for_onnx_runtime, plan_for
from graphopt.errors import GraphoptError, UnsupportedError
from graphopt.ir.io.extras import extras_of
from graphopt.ir.io.saving import write_scratch
from graphopt.ir.io.weights import weight_bytes
from graphopt.parsers.source import Source
from graphopt.passes.transforms.foreign import pin_head_sizes
from graphopt.rocm.table_files import load_table
from graphopt.runtime.feeds import Signature, signature_of
from graphopt.runtime.launchers.base import Launcher

if TYPE_CHECKING:
    from graphopt.runtime.executor import Executor

_DESCRIPTION = "description.json"


class Start:
    def __init__(self, model: str | bytes, options: Any) -> None:
        self._given, self._options, self._cache = model, options, Cache()
        self._source = Source(model)
        if self._source.path and not self._source.binary_file:
            raise UnsupportedError("it is not a binary ONNX file")
        self._model = self._source.load()

    def _key(self, *settings: object) -> str:
        main = self._given if isinstance(self._given, bytes) else Path(self._given)
        return key_of([main, *(x.path for x in extras_of(self._model).weight_files)], *settings)

    def optimized(self, open_file: Callable[[Path], None]) -> tuple[Description, object]:
        """Hands over the optimized graph's file. The second result must outlive the session."""
        scratch = None
        with self._cache.claimed(key := self._key()):
            if (folder := self._cache.find(key)) is None:
                text = describe(self._given, self._options)
                model = _optimized_for_any_sizes(self._model)

                def fill(folder: Path) -> None:
                    write_scratch(model, folder)
                    (folder / _DESCRIPTION).write_text(text)

                with suppress(GraphoptError):  # The cache's disk may be full.
                    folder = self._cache.store(key, fill, weight_bytes(model))
                if folder is None:
                    scratch = tempfile.TemporaryDirectory(None, "graphopt-", None, True)
                    fill(folder := Path(scratch.name))
        description = _description_in(folder)
        open_file(folder / "model.onnx")
        return description, scratch

    def compiled(
        self, launcher: Launcher, threads: int | None
    ) -> tuple[Description, Signature, Executor]:
        import triton

        from graphopt.cache.plans import read_plan, write_plan
        from graphopt.runtime.executor import Executor

        pin_head_sizes(self._model)
        signature, tuned = signature_of(self._model, {}), load_table(self._source.path)
        machine = type(launcher).__qualname__, launcher.gpu, triton.__version__
        with self._cache.claimed(key := self._key(machine, list(tuned))):
            plan = None
            if folder := self._cache.find(key):
                with suppress(OSError, GraphoptError):  # Another process may just have evicted it.
                    description, plan = _description_in(folder), read_plan(launcher, folder)
            if plan is None:
                text = describe(self._given, self._options)
                model, settings = (
                    screened(self._model, "triton"),
                    Settings(tuned=lambda: tuned, states={}),
                )
                description, plan = Description.parse(text), plan_for(model, launcher, settings)

                def fill(folder: Path) -> None:
                    write_plan(plan, launcher, folder)
                    (folder / _DESCRIPTION).write_text(text)

                self._cache.store(key, fill, weight_bytes(model))
        announce_fallbacks(plan)
        return description, signature, Executor(plan, launcher, threads=threads)


def _description_in(folder: Path) -> Description:
    return Description.parse((folder / _DESCRIPTION).read_text())


def _optimized_for_any_sizes(model: ir.Model) -> ir.Model:
    """ONNX Runtime lets two sizes of one name differ, so no rewrite may take them to be equal."""
    declared = {value: value.shape for value in model.graph.inputs if value.shape is not None}
    screened(model, "onnxruntime")
    seen: set[str] = set()
    for value, shape in declared.items():
        sizes: list[int | str | None] = []
        for size in shape:
            sizes.append(
                size if isinstance(size, int) else None if str(size) in seen else size.value
            )
            seen.add(str(size))
        value.shape = ir.Shape(sizes)
    optimize_for_onnx_runtime(model)
    for value, shape in declared.items():
        value.shape = shape
    return model
