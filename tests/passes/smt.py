"""Turns a graph of scalar operators into Z3's terms, so that two graphs can be proved equal."""

import numpy as np
import z3
from onnx import helper, numpy_helper

FLOATS = {2: z3.Float16(), 4: z3.Float32(), 8: z3.Float64()}
NEAREST = z3.RNE()
_ROUNDINGS = {"Ceil": z3.RTP(), "Floor": z3.RTN(), "Round": NEAREST}


class Terms:
    """With `as_reals`, floats are real numbers. Otherwise they are IEEE 754's, NaN and -0 included."""

    def __init__(self, as_reals):
        self.as_reals, self.divisors = as_reals, []

    def variable(self, name, dtype):
        if dtype.kind == "f":
            return z3.Real(name) if self.as_reals else z3.FP(name, FLOATS[dtype.itemsize])
        return z3.Bool(name) if dtype.kind == "b" else z3.BitVec(name, 8 * dtype.itemsize)

    def number(self, value, dtype):
        if dtype.kind != "f":
            return (
                z3.BoolVal(bool(value))
                if dtype.kind == "b"
                else z3.BitVecVal(int(value), 8 * dtype.itemsize)
            )
        if self.as_reals:
            return z3.Q(*float(value).as_integer_ratio())
        bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
        return z3.fpBVToFP(z3.BitVecVal(bits, 8 * dtype.itemsize), FLOATS[dtype.itemsize])

    def inputs(self, model):
        types = {
            x.name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
            for x in model.graph.input
        }
        return {name: (self.variable(name, dtype), dtype) for name, dtype in types.items()}

    def result(self, model):
        values = self.inputs(model)
        stored = {x.name: x for x in model.graph.initializer}
        stored |= {
            x.output[0]: x.attribute[0].t for x in model.graph.node if x.op_type == "Constant"
        }
        for name, tensor in stored.items():
            array = numpy_helper.to_array(tensor)
            values[name] = self.number(array.item(), array.dtype), array.dtype
        for node in (x for x in model.graph.node if x.op_type != "Constant"):
            operands = [values[name] if name else (None, None) for name in node.input]
            dtype = operands[1 if node.op_type == "Where" else 0][1]
            if node.op_type == "Cast":
                assert dtype.kind == "b"
                dtype = helper.tensor_dtype_to_np_dtype(node.attribute[0].i)
                term = z3.If(operands[0][0], self.number(1, dtype), self.number(0, dtype))
            else:
                term = self._applied(node.op_type, dtype, *(x for x, _ in operands))
            values[node.output[0]] = term, dtype
        return values[model.graph.output[0].name][0]

    def _applied(self, op, dtype, x, y=None, z=None):
        """All the integers here are signed, which is how Z3's operators read them."""
        zero, one = self.number(0, dtype), self.number(1, dtype)
        if op in ("Div", "Mod", "Reciprocal") and not z3.is_fp(x):
            self.divisors.append(x if op == "Reciprocal" else y)
        if op in _ROUNDINGS:
            return z3.fpRoundToIntegral(_ROUNDINGS[op], x)
        if op == "Clip":
            x = x if y is None else z3.If(x < y, y, x)
            return x if z is None else z3.If(x > z, z, x)
        return {
            "Abs": lambda: z3.fpAbs(x) if z3.is_fp(x) else z3.If(x < zero, -x, x),
            "Add": lambda: x + y,
            "And": lambda: z3.And(x, y),
            "BitwiseAnd": lambda: x & y,
            "BitwiseNot": lambda: ~x,
            "BitwiseXor": lambda: x ^ y,
            "Div": lambda: x / y,
            "Identity": lambda: x,
            "Mod": lambda: x % y,
            "Mul": lambda: x * y,
            "Neg": lambda: -x,
            "Not": lambda: z3.Not(x),
            "Or": lambda: z3.Or(x, y),
            "Reciprocal": lambda: one / x,
            "Relu": lambda: z3.If(x < zero, zero, x),
            "Sign": lambda: z3.If(x > zero, one, z3.If(x < zero, -one, x)),
            "Sub": lambda: x - y,
            "Where": lambda: z3.If(x, y, z),
            "Xor": lambda: z3.Xor(x, y),
        }[op]()


def counterexample(before, after, *, as_reals=False, finite=False):
    """Returns inputs on which the two differ, or None if there are none."""
    terms, solver = Terms(as_reals), z3.Solver()
    old, new = terms.result(before), terms.result(after)
    solver.set(timeout=120_000)
    solver.add(*(x != 0 for x in terms.divisors))
    if finite:
        for x in (old, *(x for x, _ in terms.inputs(before).values() if z3.is_fp(x))):
            solver.add(z3.Not(z3.fpIsNaN(x)), z3.Not(z3.fpIsInf(x)))
    solver.add(z3.Not(z3.fpEQ(old, new) if finite else old == new))
    verdict = solver.check()
    assert verdict != z3.unknown
    return solver.model() if verdict == z3.sat else None
