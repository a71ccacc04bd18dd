"""The loop IR and the launch plan, written out for people and for bundles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphopt.errors import quote
from graphopt.ir.dims import Operation, Symbol
from graphopt.ir.polynomial import Atom, Dim
from graphopt.lowering.fusion import Nest
from graphopt.lowering.loop_ir import show
from graphopt.lowering.plan import Buffer, Launch, Plan, Step


def loop_listing(nests: Sequence[Nest], given: Mapping[int, Buffer]) -> str:
    def name(tensor: int) -> str:
        return quote(given[tensor].name) if tensor in given else f"t{tensor}"

    lines = []
    for nest in nests:
        output = nest.output
        kind = f"{output.dtype.short_name()}{list(output.shape)}"
        lines += [
            f"t{output.id}: {kind} = {nest.kind} over {list(nest.axes)}",
            *(f"  # {origin}" for origin in dict.fromkeys(tensor.origin for tensor in nest.fused)),
            f"  # stored because {nest.reason}",
            *(f"  {line}" for line in show(nest.value, name)),
            "",
        ]
    return "\n".join(lines)


def plan_as_data(plan: Plan) -> dict[str, Any]:
    """JSON, as `docs/compiler.md` describes it."""
    return {
        "arch": plan.gpu.arch,
        "buffers": {str(number): _buffer(buffer) for number, buffer in plan.buffers.items()},
        "arena_size": _size(plan.arena_size),
        "guards": [{"zero": _size(zero), "message": message} for zero, message in plan.guards],
        "kernels": {
            name: {"parameters": dict(kernel.parameters), "num_warps": kernel.num_warps}
            for name, kernel in plan.kernels.items()
        },
        "steps": [_step(step) for step in plan.steps],
        "outputs": plan.outputs,
    }


def _buffer(buffer: Buffer) -> dict[str, Any]:
    return {
        "storage": buffer.storage,
        "name": buffer.name,
        "dtype": buffer.dtype and buffer.dtype.name,
        "shape": buffer.shape and [_size(size) for size in buffer.shape],
        "offset": _size(buffer.offset),
    }


def _step(step: Step) -> dict[str, Any]:
    if not isinstance(step, Launch):
        operators = [op for op, _ in step.reasons]
        return {"fallback": operators, "inputs": step.inputs, "outputs": step.outputs}
    return {
        "fast": step.fast and step.fast.name,
        "small": [_size(size) for size in step.small],
        "general": step.general.name,
        "programs": _size(step.programs),
        "buffers": [*step.reads, *step.writes],
        "sizes": [_size(size) for size in step.sizes],
    }


def _size(dim: Dim) -> Any:
    if isinstance(dim, int):
        return dim
    return [[factor, *map(_atom, monomial)] for monomial, factor in dim.terms]


def _atom(atom: Atom) -> Any:
    if isinstance(atom, Operation):
        return {atom.function.__name__: [_size(arg) for arg in atom.args]}
    assert isinstance(atom, Symbol)
    return atom.key
