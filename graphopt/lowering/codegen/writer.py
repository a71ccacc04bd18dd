"""Writes loop IR expressions as Triton statements, each once, in the outermost loop that can."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx_ir as ir

from graphopt.ir import dims
from graphopt.ir.polynomial import Atom, Dim, Expr, is_nonnegative, terms_of
from graphopt.lowering.indexing import Var, flatten
from graphopt.lowering.loop_ir import (
    BOOL,
    FLOAT,
    INT64,
    Apply,
    Const,
    Indirect,
    Load,
    Loop,
    Position,
    Scalar,
    Tensor,
    is_invariant,
    loop_vars,
)
from graphopt.lowering.scalars import cast

_HALF = ir.DataType.FLOAT16
_INFIX = {
    "add": "+",
    "and": "&",
    "eq": "==",
    "le": "<=",
    "lt": "<",
    "mul": "*",
    "ne": "!=",
    "or": "|",
    "rem": "%",
    "sub": "-",
    "xor": "^",
}


def storage_type(dtype: ir.DataType) -> str:
    return "tl.uint8" if dtype == BOOL else f"tl.{dtype.numpy().name}"


def register_type(dtype: ir.DataType) -> str:
    """float16 is computed in float32, and rounded only by a Cast or a store."""
    return {BOOL: "tl.int1", _HALF: "tl.float32"}.get(dtype) or storage_type(dtype)


def pointer_type(dtype: ir.DataType) -> str:
    if dtype == BOOL:
        return "*u8"
    kind = "fp" if dtype.is_floating_point() else "i" if dtype.is_signed() else "u"
    return f"*{kind}{dtype.bitwidth}"


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    names: dict[object, str] = field(default_factory=dict)
    masks: dict[Var, str | None] = field(default_factory=dict)
    """The variables that begin here, with the test that they are in range, where one is needed."""


class Writer:
    def __init__(self, tensors: Mapping[int, Tensor], *, wide: bool) -> None:
        self._tensors, self.wide = tensors, wide
        self._scopes = [_Scope()]
        self._count = 0
        self._tiled: set[Var] = set()
        self.reads: dict[int, str] = {}
        self.sizes: dict[Dim, str] = {}
        """Arguments that the host computes."""
        self.on_loop: Callable[[Loop], str] | None = None

    @property
    def index_type(self) -> str:
        return "tl.int64" if self.wide else "tl.int32"

    def body(self) -> list[str]:
        # The interpreter types an argument by its value, so the width is stated again.
        widen = [f"{name} = {name}.to(tl.int64)" for name in self.sizes.values() if self.wide]
        return widen + self._scopes[0].lines

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    @contextmanager
    def loop(self, name: str, extent: Dim, step: int) -> Iterator[None]:
        header = f"for {name} in range(0, {self.index(extent)}, {step}):"
        self._scopes.append(_Scope())
        yield
        lines = self._scopes.pop().lines
        self._scopes[-1].lines += [header, *(f"    {line}" for line in lines)]

    def bind(self, var: Var, text: str) -> None:
        """Give `var` one value, which is in range."""
        self.line(f"{var.name} = {text}")
        self._scopes[-1].masks[var] = None

    def bind_tile(self, var: Var, start: str | None, size: int, lying: str = "") -> None:
        """Give `var` a tile of values; `lying` is "[:, None]" or "[None, :]" in two dimensions."""
        span = f"tl.arange(0, {size}){'.to(tl.int64)' if self.wide else ''}{lying}"
        self.bind(var, span if start is None else f"{start} + {span}")
        self._tiled.add(var)
        if dims.modulo(var.extent, size) != 0 or var.extent == 0:
            self.line(f"{var.name}_in = {var.name} < {self.index(var.extent)}")
            self._scopes[-1].masks[var] = f"{var.name}_in"

    def in_range(self, *variables: Var) -> list[str]:
        masks = (scope.masks.get(var) for var in sorted(variables) for scope in self._scopes)
        return [mask for mask in masks if mask]

    def value(self, scalar: Scalar) -> str:
        for scope in self._scopes:
            if scalar in scope.names:
                return scope.names[scalar]
        if isinstance(scalar, Loop):
            assert self.on_loop is not None
            name = self._scopes[0].names[scalar] = self.on_loop(scalar)
            return name
        return self._assign(scalar, scalar.free, "v", self._expression(scalar))

    def tile(self, scalar: Scalar, shape: Sequence[int], over: Sequence[Var], fill: float) -> str:
        """`scalar` as a whole tile, with `fill` wherever a variable of `over` is out of range."""
        text, masks = self.value(scalar), self.in_range(*over)
        zeroed = isinstance(scalar, Load) and fill == 0 and set(over) <= loop_vars(*scalar.index)
        if masks and not zeroed:
            text = f"tl.where({' & '.join(masks)}, {text}, {self.value(Const(scalar.dtype, fill))})"
        whole = len(scalar.free & self._tiled) == len(shape)
        return text if whole else f"tl.broadcast_to({text}, {list(shape)})"

    def store(self, output: Tensor, offset: Dim, scalar: Scalar, axes: Sequence[Var]) -> None:
        value, masks = self.value(scalar), self.in_range(*axes)
        if register_type(output.dtype) != storage_type(output.dtype):
            value += f".to({storage_type(output.dtype)})"
        mask = f", mask={' & '.join(masks)}" if masks else ""
        self.line(f"tl.store({self._address('out', offset, axes)}, {value}{mask})")

    def index(self, dim: Dim) -> str:
        """An index expression, in brackets if it is a sum."""
        terms = []
        for monomial, factor in terms_of(dim):
            factors = [self._atom(atom) for atom in monomial]
            text = " * ".join(factors + [str(abs(factor))] * (abs(factor) != 1 or not factors))
            terms.append(f"{'-' if factor < 0 else '+'} {text}")
        text = " ".join(sorted(terms, key=lambda term: term[0] == "-")).removeprefix("+ ") or "0"
        return f"({text})" if " " in text else text

    def _assign(self, key: object, needs: frozenset[Var], stem: str, text: str) -> str:
        scope = next((s for s in reversed(self._scopes) if needs & s.masks.keys()), self._scopes[0])
        scope.names[key] = name = self.fresh(stem)
        scope.lines.append(f"{name} = {text}")
        return name

    def _size(self, dim: Dim) -> str:
        return self.sizes.setdefault(dim, f"size{len(self.sizes)}")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return atom.name
        whole = Expr.of(atom)
        if is_invariant(whole):
            return self._size(whole)
        for scope in self._scopes:
            if atom in scope.names:
                return scope.names[atom]
        return self._assign(atom, loop_vars(whole), "i", self._atom_expression(atom))

    def _atom_expression(self, atom: Atom) -> str:
        if isinstance(atom, Indirect):
            raw, extent = self.value(cast(atom.value, INT64)), self.index(atom.extent)
            wrapped = f"tl.where({raw} < 0, {raw} + {extent}, {raw})"
            last = self.index(atom.extent - 1)
            return f"tl.minimum(tl.maximum({wrapped}, 0), {last}).to({self.index_type})"
        assert isinstance(atom, dims.Operation)
        a, b = map(self.index, atom.args)
        if atom.function in (dims.minimum, dims.maximum):
            return f"tl.{atom.function.__name__}({a}, {b})"
        divides = atom.function is dims.floordiv
        if is_nonnegative(atom.args[0]):
            return f"{a} {'//' if divides else '%'} {b}"
        remainder = f"({a} % {b} + {b}) % {b}"  # Triton rounds towards zero.
        return f"({a} - {remainder}) // {b}" if divides else remainder

    def _address(self, pointer: str, offset: Dim, masked: Sequence[Var]) -> str:
        """A pointer tile is at least as large as its mask."""
        missing = sorted(set(masked) - loop_vars(offset))
        parts = [self.index(offset)] * (offset != 0) + [f"0 * {var.name}" for var in missing]
        return " + ".join([pointer, *parts])

    def _expression(self, scalar: Scalar) -> str:
        kind = register_type(scalar.dtype)
        match scalar:
            case Const(dtype, number):
                return f"tl.full([], {_literal(number, dtype)}, {kind})"
            case Position(dtype, dim):
                text = self._size(dim) if is_invariant(dim) else self.index(dim)
                return f"{text} >= 0" if dtype == BOOL else f"{text}.to({kind})"
            case Load():
                return self._load(scalar)
            case Apply(dtype, "cast", (x,)):
                rounding = f".to({storage_type(dtype)})" if dtype == _HALF else ""
                return f"{self.value(x)}{rounding}.to({kind})"
            case Apply(_, "select", args):
                return f"tl.where({', '.join(map(self.value, args))})"
            case Apply(dtype, op, (a, b)):
                sign = _INFIX.get(op) or ("/" if dtype.is_floating_point() else "//")
                return f"{self._operand(a, b)} {sign} {self._operand(b, a)}"
            case Apply(_, op, (x,)):
                return f"tl.{op}({self.value(x)})"
        raise AssertionError(scalar)

    def _operand(self, scalar: Scalar, other: Scalar) -> str:
        """An ordinary float constant reads best in place."""
        plain = isinstance(scalar, Const) and not isinstance(other, Const)
        if plain and register_type(scalar.dtype) == "tl.float32":
            assert isinstance(scalar, Const)
            if scalar.value == 0 or 1e-37 < abs(scalar.value) < 1e38:
                return _literal(scalar.value, FLOAT)
        return self.value(scalar)

    def _load(self, load: Load) -> str:
        pointer = self.reads.setdefault(load.tensor, f"in{len(self.reads)}")
        offset = flatten(load.index, self._tensors[load.tensor].shape)
        masks = self.in_range(*load.free) + [f"({self.index(c)} >= 0)" for c in load.where]
        address = self._address(pointer, offset, list(load.free))
        guard = f", mask={' & '.join(masks)}, other=0" if masks else ""
        text = f"tl.load({address}{guard})"
        if load.dtype == BOOL:
            return f"{text} != 0"
        return f"{text}.to(tl.float32)" if load.dtype == _HALF else text


def _literal(number: float, dtype: ir.DataType) -> str:
    if not dtype.is_floating_point():
        return str(int(number))
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'
