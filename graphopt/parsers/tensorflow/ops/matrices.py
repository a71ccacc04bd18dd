"""Determinants, inverses and linear systems."""

from __future__ import annotations

from onnx_ir import Value

from graphopt.parsers.tensorflow.builder import GraphBuilder
from graphopt.parsers.tensorflow.ops.loops import repeated
from graphopt.parsers.tensorflow.registry import converts


@converts("MatrixDeterminant")
def determinant(b: GraphBuilder, x: Value) -> Value:
    return b.Det(x)


@converts("MatrixSolve")
def solve(b: GraphBuilder, x: Value, sides: Value, *, adjoint: bool = False) -> Value:
    """ONNX has no solver, so this is Gauss-Jordan elimination with partial pivoting."""
    if adjoint:
        rank = b.rank_of(x)
        x = b.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])
    count = b.size_along(x, -1)
    rows = b.Unsqueeze(b.count_to(count), [1])

    def eliminate(trip: Value, system: Value) -> Value:
        at, is_here = b.vector(trip), b.Equal(rows, trip)
        sizes = b.Where(b.Less(rows, trip), -1, b.Abs(b.Gather(system, at, axis=-1)))
        pivot = b.ArgMax(sizes, axis=-2)
        order = b.Where(is_here, pivot, b.Where(b.Equal(rows, pivot), trip, rows))
        system = b.GatherElements(system, b.Expand(order, b.Shape(system)), axis=-2)
        row = b.Gather(system, at, axis=-2)
        row = b.Div(row, b.Gather(row, at, axis=-1))
        return b.Where(is_here, row, b.Sub(system, b.Mul(b.Gather(system, at, axis=-1), row)))

    system = repeated(b, count, b.Concat(x, sides, axis=-1), eliminate)
    solution = b.Slice(system, b.vector(count), b.Shape(system, start=-1), [-1])
    return b.reshape(solution, b.Shape(sides))


@converts("MatrixInverse")
def inverse(b: GraphBuilder, x: Value, *, adjoint: bool = False) -> Value:
    places = b.count_to(b.size_along(x, -1))
    identity = b.cast(b.Equal(b.Unsqueeze(places, [1]), places), b.type_of(x))
    return solve(b, x, b.Expand(identity, b.Shape(x)), adjoint=adjoint)


@converts("Cross")
def cross(b: GraphBuilder, x: Value, y: Value) -> Value:
    def term(first: list[int], second: list[int]) -> Value:
        return b.Mul(b.Gather(x, first, axis=-1), b.Gather(y, second, axis=-1))

    return b.Sub(term([1, 2, 0], [2, 0, 1]), term([2, 0, 1], [1, 2, 0]))
