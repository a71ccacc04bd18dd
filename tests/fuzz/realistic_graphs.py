"""Random graphs and feeds with the numbers that real ones have, and with operators that jump.

Gaussian inputs never land on a tie, and small whole constants merge without rounding. So a fault in
the last bit shows only with ratios, epsilons, counts and masks, before a Floor or a division.
"""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.fuzz.random_graphs import Generator
from tests.support import make_feed

FLOAT, INT32, INT64, BOOL = (
    TensorProto.FLOAT,
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.BOOL,
)
PLAIN_STEPS = """
    unary binary where transpose there_and_back slice concat clip reduce softmax linear conv
    channels_last sum_of_slices loop branch
"""
FILLS = [-np.inf, np.finfo(np.float32).min, -1e9, -1e4]


class Realistic(Generator):
    most_steps, types, sizes = 7, [FLOAT] * 7 + [INT64], (1, 2, 4, 6, 16, "N", "N", "M")

    def __init__(self, seed):
        super().__init__(seed)
        self.opset = max(self.opset, 13) if self.opset < 27 else 21

    def steps(self):
        own = [getattr(self, name) for name in vars(Realistic) if name.startswith("real_")]
        common = [self.real_scale, self.real_shift, self.real_jump, self.real_pole]
        return [getattr(self, f"step_{x}") for x in PLAIN_STEPS.split()] + 2 * own + 4 * common

    def is_tame(self, value):
        return value.dtype.kind != "f" or not (abs(value[np.isfinite(value)]) > 1e12).any()

    def weight(self, *shape):
        """Half are as people write them, and half as training leaves them."""
        if self.rng.random() < 0.5:
            return super().weight(*shape)
        return self.number(self.numbers.integers(1, self.rng.choice([2, 4, 100]), shape))

    def number(self, values):
        return self.constant(values, np.float32)

    def floats(self, x, value):
        return x if value.dtype == np.float32 else self.node("Cast", x, to=FLOAT)

    def new_input(self, kind, *shape):
        self.inputs.append(
            helper.make_tensor_value_info(name := f"i{len(self.inputs)}", kind, shape)
        )
        self.feed = make_feed(self.model([]), (3, 4, 5, 6)) | self.feed
        return name

    def real_scale(self, x, value):
        x = self.floats(x, value)
        for _ in range(self.rng.randint(1, 2)):
            whole = self.rng.randint(2, self.rng.choice([12, 500]))
            factor = self.rng.choice([whole, whole, whole, 1 / whole, 10, 100, 255, math.pi])
            x = self.node(self.rng.choice(["Mul", "Div"]), x, self.number(factor))
        return x

    def real_shift(self, x, value):
        x = self.floats(x, value)
        for _ in range(self.rng.randint(1, 2)):
            term = self.rng.choice([1, 1, 2, 0.5, 0.1, *(10.0**-n for n in (3, 6, 8, 12))])
            x = self.node(self.rng.choice(["Add", "Sub"]), x, self.number(term))
        return x

    def real_jump(self, x, value):
        op, x = (
            self.rng.choice(["Floor", "Ceil", "Round", "Sign", "Cast", "Less"]),
            self.floats(x, value),
        )
        if op == "Less":
            return self.node(op, x, self.number(self.rng.choice([0, 1, 2, 0.5])))
        if op == "Cast":  # Out of range, the result is undefined.
            bounded = self.node("Clip", x, self.number(-1e9), self.number(1e9))
            return self.node(op, bounded, to=self.rng.choice([INT32, INT64]))
        return self.node(op, x)

    def real_pole(self, x, value):
        op, x = self.rng.choice(["Div", "Mul", "Log", "Sqrt", "Pow"]), self.floats(x, value)
        other = self.rng.choice([self.number(1), self.floats(*self.picked())])
        if op in ("Div", "Mul"):
            return self.node(op, other, x if op == "Div" else self.node("Reciprocal", x))
        return self.node(op, x, *[self.number(self.rng.choice([0.5, -0.5, 2, -1]))] * (op == "Pow"))

    def picked(self):
        return (name := self.pick()), self.values[name]

    def real_odd_function(self, x, value):
        op = self.rng.choice(["Tanh", "Sinh", "Atan", "Asinh", "Erf", "Softsign", "Neg"])
        return self.node(op, self.floats(x, value))

    def real_length(self, x, _):
        return self.node("Cast", self.size_of(x), to=FLOAT)

    def real_hash(self, x, _):
        size = self.size_of(x)
        factor = self.constant([self.rng.randrange(3, 10 ** self.rng.randint(1, 9))])
        product = self.node("Mul", size, self.rng.choice([factor, factor, size]))
        low = self.node("Cast", self.node("Cast", product, to=INT32), to=INT64)
        return self.node(
            self.rng.choice(["Add", "Sub", "Less"]), low, self.rng.choice([product, size])
        )

    def real_count(self, x, value):
        weights, bias = (
            self.weight(value.shape[-1], 2),
            self.number(self.numbers.integers(-2, 2, 2)),
        )
        x = self.floats(x, value)
        if value.ndim == 2 and self.rng.random() < 0.5:
            return self.node("Gemm", x, weights, bias)
        product = self.node("MatMul", x, weights)
        return self.rng.choice([product, self.node("Add", product, bias)])

    def real_attention(self, *_):
        q, k, v = (self.new_input(FLOAT, "B", 2, 4, 4) for _ in range(3))
        if self.rng.random() < 0.5:
            k, v = (
                self.node("MatMul", k, self.number(self.numbers.normal(size=(4, 4)))) for _ in "kv"
            )
        scores = self.node("MatMul", q, self.node("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.node("Mul", scores, self.number(self.rng.choice([0.5, 0.35])))
        for _ in range(self.rng.randint(0, 2)):
            fill = self.number(self.rng.choice(FILLS))
            seen = self.constant(np.tri(4), bool)
            if self.rng.random() < 0.6:
                seen = self.new_input(BOOL, "B", 1, self.rng.choice([1, 4]), 4)
            if self.rng.random() < 0.6:
                scores = self.node("Where", seen, scores, fill)
            else:
                scores = self.node("Add", scores, self.node("Where", seen, self.number(0), fill))
        return self.node("MatMul", self.node("Softmax", scores, axis=-1), v)

    def real_group_norm(self, *_):
        x = self.new_input(FLOAT, "B", 4, 6, 6)
        groups = self.node("Reshape", x, self.constant([0, 2, -1]))
        normal = self.node("InstanceNormalization", groups, self.weight(2), self.weight(2))
        return self.node("Reshape", normal, self.node("Shape", x))

    def real_layer_norm(self, x, value):
        x = self.floats(x, value)
        centered = self.node("Sub", x, self.with_axes("ReduceMean", x, [-1]))
        variance = self.with_axes("ReduceMean", self.node("Mul", centered, centered), [-1])
        return self.node(
            "Div", centered, self.node("Sqrt", self.node("Add", variance, self.number(1e-5)))
        )


def realistic_feeds(model, seed):
    """Yields feeds of counts, of multiples of the graph's constants, and of flat or special values."""
    rng = np.random.default_rng(seed)
    scalars = [abs(numpy_helper.to_array(x).item()) for x in model.graph.initializer if not x.dims]
    units = [1, *(x for x in scalars if 1 <= x < 1e3 and x == int(x))]

    def masked(x):
        places, edge = np.indices(x.shape)[-1], rng.integers(x.shape[-1] + 1)
        return [places < edge, places >= edge, x][rng.integers(3)]

    styles = {
        "noise": lambda x: x,
        "counts": lambda x: rng.integers(0, 3, x.shape),
        "multiples": lambda x: rng.integers(0, 40, x.shape) * rng.choice(units, x.shape),
        "flat": lambda x: rng.choice([1, 100, 255]) + x / 20,
        "special": lambda x: (
            np.where(rng.random(x.shape) < 0.03, np.nan, x) if rng.integers(2) else x
        ),
        "edges": lambda x: rng.choice([-np.inf, np.inf, -0.0, 0.0, 1, -1], x.shape),
    }
    is_flat = not {"Reshape", "Transpose"} & {node.op_type for node in model.graph.node}
    for number, name in enumerate([*styles, "multiples", "counts"]):
        sizes = [(3, 4, 5, 6), (4,), (6, 2)][number % 3]
        if number >= len(styles) and is_flat:  # A length of audio, or the side of a picture.
            long = (
                (int(rng.choice(units)) * int(rng.integers(1, 12)), 3, 2)
                if number % 2
                else (2999, 3, 2)
            )
            ranks = (
                sum(bool(x.dim_param) for x in port.type.tensor_type.shape.dim)
                for port in model.graph.input
            )
            sizes = long if max(ranks) < 2 else sizes
        feed = make_feed(model, sizes, seed + number)
        for key, x in feed.items():
            if x.size and (
                x.dtype.kind == "f" or (x.dtype.kind == "i" and name in ("counts", "multiples"))
            ):
                feed[key] = styles[name](x).astype(x.dtype)
            elif x.size and x.dtype == bool:
                feed[key] = masked(x)
        yield name, feed
