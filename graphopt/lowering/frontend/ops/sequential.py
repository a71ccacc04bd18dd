"""Operators whose results along an axis follow from one another: scans and TopK."""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.analysis.forms import normalize_axis
from graphopt.ir.dtypes import DOUBLE, FLOAT, INT32, INT64
from graphopt.ir.symbolic.dims import minimum
from graphopt.ir.symbolic.polynomial import Dim, product
from graphopt.lowering.frontend.context import Context, known, lowers, padded
from graphopt.lowering.loop_ir import scalars as s
from graphopt.lowering.loop_ir.expressions import Loop, Scalar, indirect
from graphopt.lowering.loop_ir.indexing import Index, Var, flatten, replaced, unflatten
from graphopt.lowering.loop_ir.tensors import Tensor


class _Rows:
    """This views a tensor as a matrix, with `axis` along its rows."""

    def __init__(self, x: Tensor, axis: int) -> None:
        self.axis = normalize_axis(axis, len(x.shape))
        self._others = replaced(x.shape, self.axis, 1)
        self.row, self.column = Var("row", product(self._others)), Var("column", x.shape[self.axis])

    def index(self, column: Dim) -> Index:
        return replaced(unflatten(self.row.index, self._others), self.axis, column)

    def row_of(self, index: Index) -> Dim:
        return flatten(replaced(index, self.axis, 0), self._others)


@lowers("CumSum", "CumProd")
def cumulative(cx: Context, x: Tensor, _: Tensor) -> Tensor:
    rows = _Rows(x, int(known(cx.facts.scalar(cx.node.inputs[1]), "the axis")))
    kind, last = cx.node.op_type.lower(), rows.column.extent - 1

    def directed(column: Dim) -> Dim:
        return last - column if cx.attr("reverse", 0) else column

    source = directed(rows.column.index - bool(cx.attr("exclusive", 0)))
    term = padded(x, rows.index(source), kind == "cumprod")
    result = cx.define((rows.row, rows.column), Loop(x.dtype, kind, (), (term,)))
    return cx.pointwise(lambda i: result.load((rows.row_of(i), directed(i[rows.axis]))), x.shape)


@lowers("TopK")
def top_k(cx: Context, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    rows = _Rows(x, cx.attr("axis", -1))
    count = cx.attr("k") if k is None else known(cx.facts.dims(cx.node.inputs[1]), "k")[0]
    length, shape = rows.column.extent, replaced(x.shape, rows.axis, count)
    cx.require(minimum(length - count, 0), f"k, {count}, must not exceed the axis, {length}")
    key = _ordered(x.load(rows.index(rows.column.index)))
    key = key if cx.attr("largest", 1) else s.xor(key, -1)
    picks = cx.define((rows.row, Var("pick", count)), Loop(INT64, "select", (rows.column,), (key,)))
    chosen = cx.pointwise(lambda i: picks.load((rows.row_of(i), i[rows.axis])), shape)

    def value(index: Index) -> Scalar:
        return x.load(replaced(index, rows.axis, indirect(chosen.load(index), length)))

    return [cx.pointwise(value, shape), chosen]


def _ordered(x: Scalar) -> Scalar:
    """Returns a signed integer that sorts as `x` does, with NaN last and the two zeros equal."""
    if x.dtype == ir.DataType.UINT64:
        return s.xor(s.bitcast(x, INT64), int(INT64.min))
    if x.dtype.is_integer():
        return s.cast(x, INT32 if x.dtype.max <= INT32.max else INT64)
    wide, signed = (DOUBLE, INT64) if x.dtype == DOUBLE else (FLOAT, INT32)
    size = s.bitcast(s.abs_(s.cast(x, wide)), signed)
    return s.select(s.is_nan(x), int(signed.max), s.select(s.lt(x, 0), s.neg(size), size))
