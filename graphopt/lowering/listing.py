"""The loop IR, written out for people."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from graphopt.errors import quote
from graphopt.ir.dims import plainly
from graphopt.lowering.fusion.groups import Group
from graphopt.lowering.loop_ir import (
    BOOL,
    Apply,
    Const,
    Load,
    Local,
    Loop,
    Position,
    Scalar,
    Window,
)
from graphopt.lowering.planner import Planner


def loop_listing(planner: Planner) -> str:
    """Each kernel's loops, the nodes in it, and why it takes in no more."""
    given = planner.graph.given

    def name(tensor: int) -> str:
        return quote(given[tensor].name) if tensor in given else f"t{tensor}"

    lines = []
    for nest in planner.nests:
        lines.append(f"{nest.kind} over {[*nest.outer, *nest.inner]}")
        lines += [f"  # {origin}" for origin in dict.fromkeys(x.origin for x in nest.fused)]
        lines += [f"  # {note}" for note in dict.fromkeys(nest.notes)]
        for tensor in (planner.tensors[number] for number in sorted(nest.writes)):
            order = f", axes in memory {list(tensor.layout)}" if tensor.layout else ""
            lines.append(f"  t{tensor.id}: {tensor.dtype.short_name()}{list(tensor.shape)}{order}")
        lines += [*(f"  {line}" for line in _statements(nest, name)), ""]
    for node, bodies in planner.bodies.items():
        for body in bodies:
            lines.append(
                f"a body of the {node.step.op} that makes {list(map(name, node.step.writes))}"
            )
            lines += [*(f"  {line}".rstrip() for line in loop_listing(body).splitlines()), ""]
    return plainly("\n".join(lines))


def _statements(nest: Group, tensor_name: Callable[[int], str]) -> Iterator[str]:
    """Numbered lines, operands first."""
    names: dict[Scalar, str] = {}

    def named(text: str, parts: list[Scalar]) -> str:
        for part in parts:
            text = text.replace(part.key, names[part])
        return text

    def visit(scalar: Scalar) -> Iterator[str]:
        if isinstance(scalar, Const):
            names[scalar] = repr(scalar.value)
        if scalar not in names:
            for child in scalar.children:
                yield from visit(child)
            text = named(_spelled(scalar, tensor_name), list(scalar.children))
            names[scalar] = f"%{len(names)}"
            yield f"{names[scalar]}: {scalar.dtype.short_name()} = {text}"

    for part in nest.parts:
        for role, operand in part.operands.items():
            yield from visit(operand)
            yield f"{role} <- {names[operand]}"
    for store in nest.stores:
        for scalar in store.scalars:
            yield from visit(scalar)
        target = f"{tensor_name(store.tensor)}{list(store.index)}"
        yield named(f"{store.scatter or 'store'} {target} <- {store.value}", store.scalars)


def _spelled(scalar: Scalar, tensor_name: Callable[[int], str]) -> str:
    match scalar:
        case Load(_, tensor, index, where):
            return f"{tensor_name(tensor)}{list(index)}" + "".join(f" if {c} >= 0" for c in where)
        case Position(dtype, dim):
            return f"{dim} >= 0" if dtype == BOOL else str(dim)
        case Apply(_, op, args):
            return f"{op}({', '.join(map(str, args))})"
        case Loop(_, kind, over, args):
            return f"{kind} over {list(over)} of {list(args)}"
        case Window(_, kind, tap, term):
            return f"{kind} in each lane over {tap} of {term}"
        case Local(_, name):
            return f"the routine's {name}"
    return "the score"
