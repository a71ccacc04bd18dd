"""The distinct kernels of one plan, and the compiler's verdict on each."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from graphopt.lowering.schedule.functions import Generated
from graphopt.plan.tiles import Tiles
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.tables import Table
from graphopt.rocm.toolchain import Hints, Kernel

Fits = Callable[[Kernel, Gpu], bool]
_NAME_DIGITS = 10


class KernelTable:
    """Names each kernel after its code, so repeated layers share one and a bundle can find it."""

    def __init__(self, gpu: Gpu, fits: Fits | None, tuned: Table) -> None:
        """`fits` asks the compiler, whose verdict overrules the estimate of the tiling."""
        self.gpu, self._fits, self.tuned = gpu, fits, tuned
        self._known: dict[str, Kernel] = {}
        self._verdicts: dict[str, bool] = {}

    def get(
        self, pattern: str, code: Generated, tiles: Tiles, *, promises: bool, wide: bool
    ) -> Kernel:
        hints = Hints(tiles.matrix_side, tiles.waves_per_simd, tiles.k_pack)
        facts: tuple[object, ...] = code.body, code.parameters, tiles.waves, tiles.stages, promises
        facts += () if hints == Hints() else hints
        name = pattern.format(hashlib.sha256(repr(facts).encode()).hexdigest()[:_NAME_DIGITS])
        if name not in self._known:
            source = f"def {name}({', '.join(code.parameters)}):\n{code.body}"
            self._known[name] = Kernel(
                name, source, code.parameters, tiles.waves, tiles.stages, promises, wide, hints
            )
        return self._known[name]

    def fits(self, kernel: Kernel) -> bool:
        if kernel.name not in self._verdicts:
            self._verdicts[kernel.name] = self._fits is None or self._fits(kernel, self.gpu)
        return self._verdicts[kernel.name]
