"""Decides which tensors are stored. Each of those is one kernel; the rest are computed inside.

Tensors are visited from the outputs back, so all of a tensor's readers are known when its turn
comes. Whether it may join them, and whether that pays, are separate questions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphopt.ir.polynomial import Dim, polynomial, product, terms_of
from graphopt.lowering.indexing import Var, extents, flatten, indices, unflatten
from graphopt.lowering.loop_ir import (
    TEMPLATES,
    Apply,
    Load,
    Loop,
    Scalar,
    Tensor,
    loop_vars,
    rewrite,
    walk,
)

Kind = Literal["pointwise", "reduction", "dot", "attention"]
_MOST_FUSED = 64
_CHEAP_TO_REPEAT = 8
_COSTLY_OPS = frozenset({"cos", "erf", "exp", "log", "sin"})


@dataclass(frozen=True)
class Nest:
    """One kernel's loops: for each point of `axes`, `value` goes to `offset` of `output`."""

    kind: Kind
    axes: tuple[Var, ...]
    output: Tensor
    offset: Dim
    value: Scalar
    fused: tuple[Tensor, ...]
    reason: str
    """Why the output is stored, and not computed inside its readers."""


@dataclass(eq=False)
class _Root:
    """A kernel, as it grows backwards from the tensor that it stores."""

    tensor: Tensor
    reason: str
    inlined: dict[Load, Scalar] = field(default_factory=dict)
    fused: list[Tensor] = field(default_factory=list)
    inner: tuple[Var, ...] = ()
    """The variables that its reductions run over."""
    template: Tensor | None = None
    order: tuple[Var, ...] = ()
    """Its own axes, in the order in which they run through the template's result."""

    @property
    def axes(self) -> list[Var]:
        return [var for var in self.tensor.axes if var.extent != 1]


class _Site(NamedTuple):
    root: _Root
    load: Load
    is_operand: bool
    """Whether a template reads it, once for each tile that needs it."""


def fuse(order: Sequence[Tensor], stored: Collection[int]) -> list[Nest]:
    """Kernels in `order`, which is topological. `stored` tensors are needed in memory."""
    costs = _costs_from_memory(order)
    sites: dict[int, dict[_Site, None]] = defaultdict(dict)
    roots = []

    def note_loads(root: _Root, body: Scalar, is_operand: bool) -> None:
        for load in _loads(body):
            sites[load.tensor][_Site(root, load, is_operand or _is_template(body))] = None

    for tensor in reversed(order):
        readers = list(sites.pop(tensor.id, ()))
        if tensor.body is None or not (readers or tensor.id in stored):
            continue
        if tensor.id in stored:
            reason: str | None = "it is an output, or a fallback reads it"
        else:
            reason = _why_illegal(tensor, readers) or _why_unprofitable(tensor, readers, costs)
        if reason is None:
            for site in readers:
                note_loads(site.root, _inline(tensor, site), site.is_operand)
        else:
            roots.append(root := _Root(tensor, reason))
            if _is_template(tensor.body):
                root.template = tensor
            elif isinstance(tensor.body, Loop):
                root.inner = tensor.body.over
            note_loads(root, tensor.body, False)
    return [_nest(root) for root in reversed(roots)]


def _why_illegal(tensor: Tensor, readers: list[_Site]) -> str | None:
    if any(len(site.root.inlined) >= _MOST_FUSED for site in readers):
        return "the kernel that reads it is full"
    if not isinstance(tensor.body, Loop):
        return None
    (root, load, is_operand), *others = readers
    if others:
        return "it is read in more than one way"
    if is_operand or root.template is not None:
        return "its reader already has a template's loops"
    if load.where:
        return "it is read under a condition"
    if _is_template(tensor.body):
        if root.inner:
            return "its reader is a reduction"
        return (
            None
            if _storage_order(tensor, load, root) is not None
            else "it is not read once through"
        )
    if _inner_loops(tensor.body, load, root) is None:
        return "its reader does not run over the reduced axes"
    return None


def _why_unprofitable(
    tensor: Tensor, readers: list[_Site], costs: Mapping[int, float]
) -> str | None:
    assert tensor.body is not None
    if isinstance(tensor.body, Loop) or _own_cost(tensor.body) == 0:
        return None
    if costs[tensor.id] <= _CHEAP_TO_REPEAT:
        return None
    if any(site.is_operand for site in readers):
        return "a template would compute it again for each tile"
    if len(readers) > 1:
        return "several readers would each compute it"
    root, load, _ = readers[0]
    repeated = not {*root.axes, *root.inner} <= load.free
    if repeated and costs[tensor.id] < float("inf") and not root.inner:
        return "it is costly, and its reader broadcasts it"
    return None


def _costs_from_memory(order: Sequence[Tensor]) -> dict[int, float]:
    """The work for one element if nothing but the given tensors were stored."""
    costs: dict[int, float] = {}
    for tensor in order:
        if tensor.body is None or isinstance(tensor.body, Loop):
            costs[tensor.id] = 0 if tensor.body is None else float("inf")
        else:
            before = sum(costs[load.tensor] for load in _loads(tensor.body))
            costs[tensor.id] = _own_cost(tensor.body) + before
    return costs


def _own_cost(body: Scalar) -> int:
    ops = [part.op for part in walk(body) if isinstance(part, Apply)]
    return sum(_CHEAP_TO_REPEAT if op in _COSTLY_OPS else 1 for op in ops)


def _inline(tensor: Tensor, site: _Site) -> Scalar:
    root, load, body = site.root, site.load, tensor.body
    assert body is not None
    if _is_template(body):
        root.template, root.order = tensor, _storage_order(tensor, load, root) or ()
    else:
        bindings = dict(zip(tensor.axes, load.index))
        if isinstance(body, Loop):
            root.inner = _inner_loops(body, load, root) or ()
            place = flatten(indices(root.inner), extents(root.inner))
            bindings |= zip(body.over, unflatten(place, extents(body.over)))
        body = rewrite(body, bindings, where=load.where)
    root.inlined[load] = body
    root.fused.append(tensor)
    return body


def _inner_loops(reduction: Loop, load: Load, root: _Root) -> tuple[Var, ...] | None:
    """The root's variables that the reduction can run over: all those that do not index it."""
    used = loop_vars(*load.index)
    inner = tuple(var for var in (*root.axes, *root.inner) if var not in used)
    inner = tuple(dict.fromkeys(inner)) or (() if root.inner else reduction.over)
    if root.inner and inner != root.inner:
        return None
    return inner if product(extents(inner)) == product(extents(reduction.over)) else None


def _storage_order(template: Tensor, load: Load, root: _Root) -> tuple[Var, ...] | None:
    """The order of the root's axes in which it reads each element of `template` exactly once."""
    strides: dict[Var, Dim] = defaultdict(int)
    for monomial, factor in terms_of(flatten(load.index, template.shape)):
        found = [atom for atom in monomial if isinstance(atom, Var)]
        rest = polynomial([(tuple(atom for atom in monomial if atom not in found), factor)])
        if len(found) != 1 or loop_vars(rest):
            return None
        strides[found[0]] += rest
    order: list[Var] = []
    while strides:
        step = product(extents(order))
        var = next((var for var, stride in strides.items() if stride == step), None)
        if var is None:
            return None
        order.insert(0, var)
        del strides[var]
    covered = set(order) == set(root.axes) and product(extents(order)) == product(template.shape)
    return tuple(order) if covered else None


def _nest(root: _Root) -> Nest:
    """Put the root's expression in terms of the few axes that its kind of kernel tiles."""
    tensor, template = root.tensor, root.template
    assert tensor.body is not None
    kind: Kind
    groups: list[tuple[Dim, Sequence[Var]]]
    if template is not None:
        assert isinstance(template.body, Loop)
        kind, axes = template.body.kind, template.axes  # type: ignore[assignment]
        groups = [(flatten(indices(axes), template.shape), root.order)]
    else:
        outer = [var for var in root.axes if var not in root.inner]
        parts = {"row": outer, "column": root.inner} if root.inner else {"x": outer}
        kind = "reduction" if root.inner else "pointwise"
        axes = tuple(Var(name, product(extents(part))) for name, part in parts.items())
        groups = [(axis.index, part) for axis, part in zip(axes, parts.values())]
    bindings = {
        var: at for place, part in groups for var, at in zip(part, unflatten(place, extents(part)))
    }
    value = rewrite(rewrite(tensor.body, {}, loads=root.inlined), bindings)
    offset = flatten([bindings.get(var, var.index) for var in tensor.axes], tensor.shape)
    return Nest(kind, axes, tensor, offset, value, (*reversed(root.fused), tensor), root.reason)


def _is_template(body: Scalar) -> bool:
    return isinstance(body, Loop) and body.kind in TEMPLATES


def _loads(body: Scalar) -> Iterator[Load]:
    return (part for part in walk(body) if isinstance(part, Load))
