"""The loop IR: a tensor is a shape, and an expression for the element at an index.

Fusion is then substitution: put a tensor's expression in the place of a load from it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from graphopt.ir.dims import Shape, at_most
from graphopt.ir.polynomial import Atom, Dim, Expr, high, is_nonnegative, map_symbols, symbols_of
from graphopt.lowering.indexing import Index, Var

BOOL, FLOAT, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT64
TEMPLATES = ("dot", "attention")


@dataclass(frozen=True, eq=False)
class Scalar:
    """One element's value. Expressions with the same structure are equal."""

    dtype: ir.DataType

    @property
    def children(self) -> Sequence[Scalar]:
        return [atom.value for atom in sorted(symbols_of(*self.dims)) if isinstance(atom, Indirect)]

    @property
    def dims(self) -> Sequence[Dim]:
        return ()

    @cached_property
    def free(self) -> frozenset[Var]:
        """The loop variables that it depends on."""
        return loop_vars(*self.dims).union(*(child.free for child in self.children))

    @cached_property
    def key(self) -> str:
        fields = [getattr(self, name) for name in self.__dataclass_fields__]
        return hashlib.blake2b(
            f"{type(self).__name__}{fields}".encode(), digest_size=12
        ).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scalar) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


@dataclass(frozen=True, eq=False, repr=False)
class Const(Scalar):
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class Position(Scalar):
    """An index or a size, as a number."""

    dim: Dim

    @property
    def dims(self) -> Sequence[Dim]:
        return (self.dim,)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Scalar):
    tensor: int
    index: Index
    where: tuple[Dim, ...] = ()
    """The load happens only where none of these is negative; elsewhere its value is arbitrary."""

    @property
    def dims(self) -> Sequence[Dim]:
        return self.index + self.where


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Scalar):
    op: str
    args: tuple[Scalar, ...]

    @property
    def children(self) -> Sequence[Scalar]:
        return self.args


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Scalar):
    """Combines `args` over `over`: a "sum", "max" or "min", or one of the TEMPLATES."""

    kind: str
    over: tuple[Var, ...]
    args: tuple[Scalar, ...]

    @property
    def children(self) -> Sequence[Scalar]:
        return self.args

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset().union(*(arg.free for arg in self.args)) - set(self.over)


class Indirect(Atom):
    """An index read from data. Negative ones count from the back, and all are kept in range."""

    __slots__ = ("extent", "value")

    def __init__(self, value: Scalar, extent: Dim) -> None:
        super().__init__(f"at({value.key}, {extent})", 0, max(high(extent) - 1, 0))
        self.value, self.extent = value, extent
        self.ceilings = (extent - 1,)
        self.symbols = self.symbols | value.free


@dataclass(frozen=True)
class Tensor:
    id: int
    dtype: ir.DataType
    shape: Shape
    origin: str
    """The node that it comes from, for people to read."""
    axes: tuple[Var, ...] = ()
    body: Scalar | None = None
    """The element at `axes`. None for a tensor that is given: an input, a weight, a fallback's."""

    def load(self, index: Sequence[Dim], where: Sequence[Dim] = ()) -> Scalar:
        if isinstance(self.body, Const):
            return self.body
        return _load(self.dtype, self.id, tuple(index), where)


def loop_vars(*dims: Dim) -> frozenset[Var]:
    return frozenset(atom for atom in symbols_of(*dims) if isinstance(atom, Var))


def is_invariant(dim: Dim) -> bool:
    """Whether the host can compute `dim` before the launch."""
    return not any(isinstance(atom, Var | Indirect) for atom in symbols_of(dim))


def position(dim: Dim, dtype: ir.DataType = INT64) -> Scalar:
    """With a dtype of BOOL, whether `dim` is not negative."""
    if dtype == BOOL and (is_nonnegative(dim) or at_most(dim, -1)):
        return Const(BOOL, is_nonnegative(dim))
    return Const(dtype, dim) if isinstance(dim, int) else Position(dtype, dim)


def indirect(value: Scalar, extent: Dim) -> Dim:
    if extent == 1:
        return 0
    if isinstance(value, Const):
        index = int(value.value) + (extent if value.value < 0 else 0)
        if is_nonnegative(index) and at_most(index + 1, extent):
            return index
    return Expr.of(Indirect(value, extent))


def apply(op: str, dtype: ir.DataType, *args: Scalar) -> Scalar:
    if op == "select" and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    if op == "cast" and args[0].dtype == dtype:
        return args[0]
    return Apply(dtype, op, args)


def walk(root: Scalar) -> Iterator[Scalar]:
    """Each distinct part of an expression, the root first."""
    pending, seen = [root], {root}
    while pending:
        yield (scalar := pending.pop())
        for child in scalar.children:
            if child not in seen:
                seen.add(child)
                pending.append(child)


def rewrite(
    root: Scalar,
    bindings: Mapping[Var, Dim],
    *,
    where: Sequence[Dim] = (),
    loads: Mapping[Load, Scalar] | None = None,
) -> Scalar:
    """Substitute for variables, all at once; make each load conditional on `where`; expand `loads`.

    A Loop over a substituted variable runs over the variables that take its place.
    """
    done: dict[Scalar, Scalar] = {}

    def atom(found: Atom) -> Dim:
        if isinstance(found, Indirect):
            return indirect(visit(found.value), found.extent)
        return bindings.get(found, Expr.of(found)) if isinstance(found, Var) else Expr.of(found)

    def dims(*given: Dim) -> Index:
        return tuple(dim if is_invariant(dim) else map_symbols(dim, atom) for dim in given)

    def rebuild(scalar: Scalar) -> Scalar:
        match scalar:
            case Load() if loads and scalar in loads:
                return visit(loads[scalar])
            case Load(dtype, tensor, index, own):
                return _load(dtype, tensor, dims(*index), (*dims(*own), *where))
            case Position(dtype, dim):
                return position(dims(dim)[0], dtype)
            case Apply(dtype, op, args):
                return apply(op, dtype, *map(visit, args))
            case Loop(dtype, kind, over, args):
                if any(var in bindings for var in over):
                    over = tuple(sorted(loop_vars(*dims(*map(Expr.of, over)))))
                return Loop(dtype, kind, over, tuple(map(visit, args)))
        return scalar

    def visit(scalar: Scalar) -> Scalar:
        if scalar not in done:
            done[scalar] = rebuild(scalar)
        return done[scalar]

    return visit(root)


def _load(dtype: ir.DataType, tensor: int, index: Index, where: Sequence[Dim]) -> Scalar:
    if any(at_most(condition, -1) for condition in where):
        return Const(dtype, 0)
    needed = dict.fromkeys(condition for condition in where if not is_nonnegative(condition))
    return Load(dtype, tensor, index, tuple(needed))


def show(root: Scalar, describe: Callable[[int], str]) -> list[str]:
    """An expression as numbered lines, operands first."""
    names: dict[Scalar, str] = {}
    lines = []

    def name(scalar: Scalar) -> str:
        if isinstance(scalar, Const):
            return repr(scalar.value)
        if scalar not in names:
            parts = [name(child) for child in scalar.children]
            match scalar:
                case Load(_, tensor, index, where):
                    text = f"{describe(tensor)}{list(index)}" + "".join(
                        f" if {c} >= 0" for c in where
                    )
                case Position(dtype, dim):
                    text = f"{dim} >= 0" if dtype == BOOL else str(dim)
                case Apply(_, op, _):
                    text = f"{op}({', '.join(parts)})"
                case Loop(_, kind, over, _):
                    text = f"{kind} over {list(over)} of ({', '.join(parts)})"
            for child, part in zip(scalar.children, parts):
                text = text.replace(child.key, part)
            names[scalar] = f"%{len(names)}"
            lines.append(f"{names[scalar]}: {scalar.dtype.short_name()} = {text}")
        return names[scalar]

    result = name(root)
    return [*lines, f"store {result}"]
