"""The four kinds of kernel. Each lays out its loops, and the writer fills in the expressions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphopt.ir.dims import at_most, ceildiv
from graphopt.ir.polynomial import Dim, product
from graphopt.lowering import scalars as s
from graphopt.lowering.codegen.writer import Writer, pointer_type, register_type, storage_type
from graphopt.lowering.fusion import Nest
from graphopt.lowering.indexing import Var
from graphopt.lowering.loop_ir import BOOL, Const, Loop, Scalar, Tensor, loop_vars, position, walk
from graphopt.lowering.tiling import Tiles, template_of

_DOWN, _ACROSS = "[:, None]", "[None, :]"
_LOWEST = 'float("-inf")'


class Generated(NamedTuple):
    body: str
    parameters: dict[str, str]
    programs: Dim
    reads: tuple[int, ...]
    sizes: tuple[Dim, ...]


def generate(nest: Nest, tiles: Tiles, tensors: Mapping[int, Tensor], *, wide: bool) -> Generated:
    """`wide` computes indices in 64 bits."""
    w = Writer(tensors, wide=wide)
    programs = _KINDS[nest.kind](w, nest, tiles.sizes)
    parameters = {name: pointer_type(tensors[tensor].dtype) for tensor, name in w.reads.items()}
    parameters["out"] = pointer_type(nest.output.dtype)
    parameters |= dict.fromkeys(w.sizes.values(), "i64" if wide else "i32")
    body = "".join(f"    {line}\n" for line in w.body())
    return Generated(body, parameters, programs, tuple(w.reads), tuple(w.sizes))


def _share_out(w: Writer, *axes: tuple[Var, int | None, str]) -> Dim:
    """Give each program one tile of each axis, or one value where the tile is None.

    The grid is flat, since only its first dimension may pass 65,535. The last axis runs fastest.
    """
    counts = [ceildiv(var.extent, tile or 1) for var, tile, _ in axes]
    w.line(f"program = tl.program_id(0){'.to(tl.int64)' if w.wide else ''}")
    for place, (var, tile, lying) in enumerate(axes):
        which, faster = "program", product(counts[place + 1 :])
        if counts[place] != 1 and faster != 1:
            which += f" // {w.index(faster)}"
        if counts[place] != 1 and product(counts[:place]) != 1:
            which += f" % {w.index(counts[place])}"
        if tile is not None:
            w.bind_tile(var, None if counts[place] == 1 else f"{which} * {tile}", tile, lying)
        elif var.extent != 1:
            w.bind(var, which)
    return product(counts)


def _finish(w: Writer, nest: Nest, axes: Sequence[Var]) -> None:
    w.store(nest.output, nest.offset, nest.value, axes)


def _pointwise(w: Writer, nest: Nest, tiles: Mapping[str, int]) -> Dim:
    programs = _share_out(w, (nest.axes[0], tiles["x"], ""))
    _finish(w, nest, nest.axes)
    return programs


def _reduction(w: Writer, nest: Nest, tiles: Mapping[str, int]) -> Dim:
    """Rows that fit one tile are loaded once. Longer ones take a loop for each pass."""
    row, column = nest.axes
    shape = [tiles["row"], tiles["column"]]
    programs = _share_out(w, (row, shape[0], _DOWN))
    resident = at_most(column.extent, shape[1])
    if resident:
        w.bind_tile(column, None, shape[1], _ACROSS)

    def reduce(loop: Loop) -> str:
        neutral, kind = _neutral(loop.kind, loop.dtype), register_type(loop.dtype)
        if resident:
            partial = w.fresh("terms")
            w.line(f"{partial} = {w.tile(loop.args[0], shape, [column], neutral)}")
        else:
            _evaluate_inner_loops(w, loop.args[0])
            partial = w.fresh("partial")
            w.line(f"{partial} = tl.broadcast_to({w.value(Const(loop.dtype, neutral))}, {shape})")
            with w.loop("start", column.extent, shape[1]):
                w.bind_tile(column, "start", shape[1], _ACROSS)
                w.line(f"{partial}_terms = {w.tile(loop.args[0], shape, [column], neutral)}")
                w.line(f"{partial} = {_combined(loop.kind, partial, f'{partial}_terms')}")
        result = w.fresh(loop.kind)
        w.line(f"{result} = tl.{loop.kind}({partial}, 1).to({kind}){_DOWN}")
        if loop.kind != "sum" and loop.dtype.is_floating_point():  # tl.max and tl.min skip NaN.
            nans = f"tl.sum(tl.where({partial} != {partial}, {partial}, 0.0), 1){_DOWN}"
            w.line(f"{result} = {result} + {nans}")
        return result

    w.on_loop = reduce
    if column not in loop_vars(nest.offset):
        _finish(w, nest, [row])
    elif resident:
        _finish(w, nest, nest.axes)
    else:
        _evaluate_inner_loops(w, nest.value)
        with w.loop("start", column.extent, shape[1]):
            w.bind_tile(column, "start", shape[1], _ACROSS)
            _finish(w, nest, nest.axes)
    return programs


def _evaluate_inner_loops(w: Writer, scalar: Scalar) -> None:
    """Passes over a row follow one another; they do not nest."""
    for part in walk(scalar):
        if isinstance(part, Loop):
            w.value(part)


def _neutral(kind: str, dtype: ir.DataType) -> float:
    if kind == "sum":
        return 0
    if dtype.is_floating_point():
        return -math.inf if kind == "max" else math.inf
    return int(dtype.min if kind == "max" else dtype.max)


def _combined(kind: str, a: str, b: str) -> str:
    if kind == "sum":
        return f"{a} + {b}"
    return f"tl.where(({b} {'>' if kind == 'max' else '<'} {a}) | ({b} != {b}), {b}, {a})"


def _matrix(w: Writer, name: str, scalar: Scalar, shape: Sequence[int], summed: Var) -> None:
    """An operand of tl.dot, which is zero past the end of the axis that is summed."""
    narrow = storage_type(scalar.dtype) != register_type(scalar.dtype)
    rounding = f".to({storage_type(scalar.dtype)})" if narrow else ""
    w.line(f"{name} = {w.tile(scalar, shape, [summed], 0)}{rounding}")


def _dot(w: Writer, nest: Nest, tiles: Mapping[str, int]) -> Dim:
    (batch, m, n), template = nest.axes, template_of(nest)
    rows, columns, depth = tiles["m"], tiles["n"], tiles["k"]
    (across, down), (left, right) = template.over, template.args
    programs = _share_out(w, (batch, None, ""), (m, rows, _DOWN), (n, columns, _ACROSS))
    w.line(f"total = tl.zeros([{rows}, {columns}], tl.float32)")
    with w.loop("start", across.extent, depth):
        w.bind_tile(across, "start", depth, _ACROSS)
        w.bind_tile(down, "start", depth, _DOWN)
        _matrix(w, "left", left, [rows, depth], across)
        _matrix(w, "right", right, [depth, columns], down)
        w.line('total = tl.dot(left, right, total, input_precision="ieee")')
    w.on_loop = lambda _: "total"
    _finish(w, nest, [m, n])
    return programs


def _attention(w: Writer, nest: Nest, tiles: Mapping[str, int]) -> Dim:
    """Flash attention: the softmax is kept as a running maximum and sum, and no score is stored."""
    (batch, m, head, d), template = nest.axes, template_of(nest)
    rows, keys, depth, width = (tiles[name] for name in "mncd")
    n, n_value, c_query, c_key = template.over
    query, key, value, bias, scale, empty_row = template.args
    programs = _share_out(w, (batch, None, ""), (head, None, ""), (m, rows, _DOWN))
    w.bind_tile(c_query, None, depth, _ACROSS)
    w.bind_tile(c_key, None, depth, _DOWN)
    w.bind_tile(d, None, width, _ACROSS)
    _matrix(w, "query", query, [rows, depth], c_query)
    w.line(f"peak = tl.full([{rows}], {_LOWEST}, tl.float32)")
    w.line(f"mass = tl.zeros([{rows}], tl.float32)")
    w.line(f"total = tl.zeros([{rows}, {width}], tl.float32)")
    with w.loop("start", n.extent, keys):
        w.bind_tile(n, "start", keys, _ACROSS)
        w.bind_tile(n_value, "start", keys, _DOWN)
        _matrix(w, "key", key, [depth, keys], c_key)
        w.line(f'scores = tl.dot(query, key, input_precision="ieee") * {w.value(scale)}')
        if not isinstance(bias, Const) or bias.value:
            w.line(f"scores = scores + {w.value(bias)}")
        for mask in w.in_range(n):
            w.line(f"scores = tl.where({mask}, scores, {_LOWEST})")
        w.line("new_peak = tl.maximum(peak, tl.max(scores, 1))")
        w.line(f"shift = tl.where(new_peak == {_LOWEST}, 0.0, new_peak)")
        w.line(f"weights = tl.exp(scores - shift{_DOWN})")
        w.line("decay = tl.exp(peak - shift)")
        w.line("mass = mass * decay + tl.sum(weights, 1)")
        w.line("peak = new_peak")
        _matrix(w, "value", value, [keys, width], n_value)
        w.line(f"total = total * decay{_DOWN}")
        w.line('total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")')
    # With no keys at all, the product is an empty sum whatever a masked row gives.
    empty = w.value(s.select(position(n.extent - 1, BOOL), empty_row, 0.0))
    w.line(f"total = tl.where(mass{_DOWN} == 0, {empty}, total / mass{_DOWN})")
    w.on_loop = lambda _: "total"
    _finish(w, nest, [m, d])
    return programs


_KINDS = {"pointwise": _pointwise, "reduction": _reduction, "dot": _dot, "attention": _attention}
