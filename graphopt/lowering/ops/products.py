"""Matrix products and attention, which become templates with generated operands and epilogues."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphopt.ir.dims import Shape, floordiv
from graphopt.ir.nodes import use_count
from graphopt.ir.polynomial import Dim, product
from graphopt.lowering import scalars as s
from graphopt.lowering.context import Context, Element, NoLowering, lowers
from graphopt.lowering.indexing import Index, Var, flatten, unflatten
from graphopt.lowering.loop_ir import BOOL, FLOAT, Const, Loop, Scalar, Tensor, position
from graphopt.passes.rules.attention import WIDEST_HEAD

Factor = Callable[[Dim, Dim, Dim], Scalar]
"""An operand's element, by batch, row and column."""


def _dot(cx: Context, sizes: Shape, depths: Shape, left: Factor, right: Factor) -> Tensor:
    """A tensor of `sizes`, which are the batch, the rows and the columns."""
    if not cx.dtype.is_floating_point():
        raise NoLowering("it has no kernel for integers")
    cx.require_equal(depths[0], depths[1], "the inner sizes")
    batch, m, n = axes = [Var(name, size) for name, size in zip(("batch", "m", "n"), sizes)]
    # The left operand's tile has k along its columns, and the right one's along its rows.
    across, down = Var("k_left", depths[0]), Var("k_right", depths[0])
    factors = left(batch.index, m.index, across.index), right(batch.index, down.index, n.index)
    return cx.define(axes, Loop(cx.dtype, "dot", (across, down), factors))


@lowers("MatMul")
def matmul(cx: Context, a: Tensor, b: Tensor) -> Tensor:
    batch = cx.shape[: len(cx.shape) - (len(a.shape) > 1) - (len(b.shape) > 1)]
    a = cx.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
    b = cx.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    depths = a.shape[-1], b.shape[-2]
    if len(b.shape) == 2:  # One matrix serves every batch, so the batch is just more rows.
        rows = a.shape[:-1]
        result = _dot(
            cx,
            (1, product(rows), b.shape[1]),
            depths,
            lambda _, m, k: a.load((*unflatten(m, rows), k)),
            lambda _, k, n: b.load((k, n)),
        )
        full = (*rows, b.shape[1])
        return cx.reshape(
            cx.pointwise(lambda i: result.load((0, flatten(i[:-1], rows), i[-1])), full)
        )

    def factor(x: Tensor) -> Factor:
        stretch = cx.stretch(x.shape[:-2], batch)
        return lambda which, row, column: x.load((*stretch(unflatten(which, batch)), row, column))

    sizes = product(batch), a.shape[-2], b.shape[-1]
    return cx.reshape(_dot(cx, sizes, depths, factor(a), factor(b)))


@lowers("Gemm")
def gemm(cx: Context, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if len(a.shape) != 2:
        raise NoLowering("its first operand is not a matrix")
    flip_a, flip_b = bool(cx.attr("transA", 0)), bool(cx.attr("transB", 0))
    alpha, beta = cx.attr("alpha", 1.0), cx.attr("beta", 1.0)

    def factor(x: Tensor, flip: bool) -> Factor:
        return lambda _, row, column: x.load((column, row) if flip else (row, column))

    depths = a.shape[not flip_a], b.shape[flip_b]
    result = _dot(cx, (1, *cx.shape), depths, factor(a, flip_a), factor(b, flip_b))
    bias = cx.broadcast(c) if c is not None and beta else None

    def element(index: Index) -> Scalar:
        value = _times(result.load((0, *index)), alpha)
        return value if bias is None else s.add(value, _times(bias(index), beta))

    return cx.pointwise(element)


@lowers("Attention")
def attention(
    cx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *cache: Tensor | None
) -> Tensor:
    _require_plain_attention(cx, cache)
    if len(q.shape) == 3:
        q = _split_heads(cx, q, cx.attr("q_num_heads"))
        k, v = (_split_heads(cx, x, cx.attr("kv_num_heads")) for x in (k, v))
    (batches, heads, queries, depth), (_, kv_heads, keys, width) = q.shape, v.shape
    if not all(isinstance(size, int) and 0 < size <= WIDEST_HEAD for size in (depth, width)):
        raise NoLowering(f"a head is dynamic or wider than {WIDEST_HEAD}")
    for size, other in zip((*k.shape, v.shape[0]), (batches, kv_heads, keys, depth, batches)):
        cx.require_equal(size, other, "the sizes of query, key and value")
    group = floordiv(heads, kv_heads)
    cx.require_equal(group * kv_heads, heads, "the query heads and those that groups serve")
    names = ("batch", "m", "head", "d")
    b, m, h, d = axes = [Var(*pair) for pair in zip(names, (batches, queries, heads, width))]
    # Each operand's tile lies its own way, so each has variables of its own.
    over = Var("n", keys), Var("n_value", keys), Var("c_query", depth), Var("c_key", depth)
    n, n_value, c_query, c_key = (var.index for var in over)
    shared = floordiv(h.index, group)
    bias = _score_bias(cx, mask, (batches, heads, queries, keys))
    operands = (
        q.load((b.index, h.index, m.index, c_query)),
        k.load((b.index, shared, n, c_key)),
        v.load((b.index, shared, n_value, d.index)),
        bias((b.index, h.index, m.index, n)),
        Const(FLOAT, cx.attr("scale") or 1 / math.sqrt(depth)),  # type: ignore[arg-type]
        Const(FLOAT, math.nan if cx.attr("nan_rows", 0) else 0.0),
    )
    # Stored as [batch, length, head, size], which is how the next projection reads it.
    result = cx.define(axes, Loop(cx.dtype, "attention", over, operands))
    if len(cx.shape) == 3:
        return cx.reshape(result)
    return cx.pointwise(lambda i: result.load((i[0], i[2], i[1], i[3])))


def _require_plain_attention(cx: Context, cache: tuple[Tensor | None, ...]) -> None:
    if any(cache) or any(map(use_count, cx.node.outputs[1:])):
        raise NoLowering("it has a KV cache, or further outputs")
    windows = cx.attr("left_window_size", -1), cx.attr("right_window_size", -1)
    if cx.attr("softcap", 0) or windows != (-1, -1) or cx.attr("softmax_precision", FLOAT) != FLOAT:
        raise NoLowering("it has a soft cap, a window or a softmax type of its own")


def _split_heads(cx: Context, x: Tensor, heads: int | None) -> Tensor:
    if not heads:
        raise NoLowering("the number of heads is missing")
    batch, length, size = x.shape[0], x.shape[1], floordiv(x.shape[2], heads)
    cx.require_equal(size * heads, x.shape[2], "the heads' total and the hidden size")
    shape = (batch, heads, length, size)
    return cx.pointwise(lambda i: x.load((i[0], i[2], i[1] * size + i[3])), shape)


def _score_bias(cx: Context, mask: Tensor | None, scores: Shape) -> Element:
    """What is added to the scaled scores."""
    nothing = Const(FLOAT, 0.0)
    if mask is not None and not cx.node.domain:  # ONNX pads a short mask; ours broadcasts.
        cx.require_equal((mask.shape or (1,))[-1], scores[-1], "the lengths of mask and keys")
    read = mask and cx.broadcast(mask, scores)

    def element(index: Index) -> Scalar:
        value = read(index) if read else nothing
        bias = s.select(value, nothing, -math.inf) if value.dtype == BOOL else s.cast(value, FLOAT)
        if cx.attr("is_causal", 0):
            return s.select(position(index[2] - index[3], BOOL), bias, -math.inf)
        return bias

    return element


def _times(x: Scalar, factor: float) -> Scalar:
    return x if factor == 1 else s.mul(x, factor)
