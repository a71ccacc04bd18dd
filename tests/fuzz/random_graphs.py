"""Seeded random graphs, rich in what the rules match. Each step is kept only if the graph runs."""

import contextlib
import functools
import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support import MAX, feeds_for, make_feed, run, runner

TYPES = [TensorProto.FLOAT] * 4 + [TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL]
TYPES = TYPES * 3 + [
    getattr(TensorProto, x)
    for x in ("DOUBLE", "FLOAT16", "INT8", "INT16", "UINT8", "UINT16", "UINT32", "UINT64")
]


class Generator:
    largest, most_steps, types = 4096, 14, TYPES
    sizes = (1, 2, 3, 4, 6, "N", "N", "M") * 8 + (0,)

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.rng.choice([7, 9, 10, 11, 11, 13, 13, 15, 18, 18, 21, 24, 27])
        self.nodes, self.weights, self.inputs = [], [], []
        for name in ("x", "v")[: self.rng.randint(1, 2)]:
            shape = [self.rng.choice(self.sizes) for _ in range(self.rng.randint(1, 4))]
            self.inputs.append(
                helper.make_tensor_value_info(name, self.rng.choice(self.types), shape)
            )
        self.feed = make_feed(self.model([]), (3, 4, 5, 6))
        self.values = dict(self.feed)

    def model(self, outputs):
        ports = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, ports, self.weights)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)]
        )

    def generate(self):
        steps = self.steps()
        for _ in range(self.rng.randint(3, self.most_steps)):
            kept = len(self.nodes)
            name = self.pick()
            try:
                result = self.rng.choice(steps)(name, self.values[name])
                (value,) = run(self.model([result]), self.feed)
                assert value.size or not all(x.size for x in self.feed.values())
                assert value.size <= self.largest and value.ndim <= 5 and self.is_tame(value)
                self.values[result] = value
            except Exception:
                del self.nodes[kept:]
        read = {name for node in self.nodes for name in node.input}
        ends = [name for name in self.values if name not in read or self.rng.random() < 0.1]
        return self.model(ends or list(self.values)[-1:])

    def steps(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        return list(filter(None, steps))

    def is_tame(self, value):
        return np.abs(value).max(initial=0) < 1e4

    def pick(self, like=None):
        names = [n for n, v in self.values.items() if like is None or v.dtype == like.dtype]
        return names[-1] if self.rng.random() < 0.65 else self.rng.choice(names)

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, values, dtype=np.int64):
        name = f"c{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name

    def weight(self, *shape):
        return self.constant(self.numbers.uniform(0.5, 1.5, shape), np.float32)

    def with_axes(self, op, x, axes, **attributes):
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.node(op, x, self.constant(axes), **attributes)
        return self.node(op, x, axes=axes, **attributes)

    def axis(self, value):
        return self.rng.randrange(-value.ndim if self.opset >= 11 else 0, value.ndim)

    def operand(self, value):
        if self.rng.random() < 0.4:
            return self.pick(value)
        shape = [
            self.rng.choice([1, size]) for size in value.shape[self.rng.randint(0, value.ndim) :]
        ]
        fill = self.rng.choice([0, 1, 1, 2, None])
        numbers = self.numbers.integers(-2, 4, shape) if fill is None else np.full(shape, fill)
        return self.constant(numbers, value.dtype)

    def size_of(self, name):
        index = self.constant(self.axis(self.values[name]))
        return self.with_axes(
            "Unsqueeze", self.node("Gather", self.node("Shape", name), index), [0]
        )

    def step_unary(self, x, value):
        return self.node(
            self.rng.choice(["Neg", "Abs", "Relu", "Identity", "Not", "Tanh", "Sigmoid"]), x
        )

    def step_binary(self, x, value):
        ops = ["And", "Or", "Xor"] if value.dtype == bool else ["Add", "Sub", "Mul", "Mul", "Max"]
        operands = [x, self.operand(value)]
        return self.node(self.rng.choice(ops), *operands[:: self.rng.choice([1, -1])])

    step_more_binary = step_yet_more_binary = step_binary

    def step_divide(self, x, value):
        divisor = self.rng.choice([1, 2, -2])
        return self.node(self.rng.choice(["Div", "Mod"]), x, self.constant(divisor, value.dtype))

    def step_where(self, x, value):
        test = self.node("Less", self.pick(np.int64(0)), self.constant(self.rng.randint(0, 3)))
        return self.node(
            "Where", self.rng.choice([test, self.node("Not", test)]), x, self.operand(value)
        )

    def step_cast(self, x, value):
        exact = [TensorProto.FLOAT, TensorProto.DOUBLE]  # Truncation would magnify rounding.
        return self.node("Cast", x, to=self.rng.choice(exact if value.dtype.kind == "f" else TYPES))

    def step_shape(self, x, value):
        return self.node(self.rng.choice(["Shape", "Shape", "Size"]), x)

    def step_reshape(self, x, value):
        target = [
            self.rng.choice([0, size]) for size in value.shape[: self.rng.randint(0, value.ndim)]
        ]
        tail = [-1, *self.rng.choice([[], [], [1], [2], [3]])]
        return self.node("Reshape", x, self.constant(target + tail[:: self.rng.choice([1, -1])]))

    def step_computed_shape(self, x, value):
        sizes = [
            self.size_of(self.rng.choice([x, x, self.pick()]))
            for _ in range(self.rng.randint(1, 2))
        ]
        if self.rng.random() < 0.3:
            sizes[0] = self.node(
                self.rng.choice(["Add", "Sub", "Mul", "Div"]), sizes[0], self.constant([2])
            )
        op = self.rng.choice(["Reshape", "Reshape", "Expand"])
        sizes.insert(self.rng.randint(0, len(sizes)), self.constant([-1 if op == "Reshape" else 1]))
        return self.node(op, x, self.node("Concat", *sizes, axis=0))

    def step_like(self, x, value):
        op = self.rng.choice(["Reshape", "Expand"])
        zeros = (
            {"allowzero": self.rng.randint(0, 1)} if op == "Reshape" and self.opset >= 14 else {}
        )
        return self.node(op, x, self.node("Shape", self.pick()), **zeros)

    def step_unit_axis(self, x, value):
        return self.with_axes(self.rng.choice(["Squeeze", "Unsqueeze"]), x, [self.axis(value)])

    def step_flatten(self, x, value):
        return self.node("Flatten", x, axis=self.axis(value))

    def step_transpose(self, x, value):
        return self.node("Transpose", x, perm=self.rng.sample(range(value.ndim), value.ndim))

    def step_there_and_back(self, x, value):
        perm = self.rng.sample(range(value.ndim), value.ndim)
        step = self.rng.choice(
            [
                self.step_unary,
                self.step_binary,
                self.step_reduce,
                self.step_softmax,
                self.step_slice,
                self.step_concat,
            ]
        )
        inner = step(self.node("Transpose", x, perm=perm), value.transpose(perm))
        return self.node("Transpose", inner, perm=np.argsort(perm).tolist())

    def step_slice(self, x, value):
        bounds = [
            self.constant([self.rng.choice(c)])
            for c in ([0, 0, 1, -1, -2, 5], [1, 2, -1, MAX, MAX, -MAX])
        ]
        if self.rng.random() < 0.3:
            bounds[self.rng.randint(0, 1)] = self.node(
                "Sub", self.size_of(self.pick()), self.constant([self.rng.randint(0, 2)])
            )
        # ONNX Runtime and the specification disagree on stepping back to the largest end.
        is_open = any(x.name == bounds[1] and numpy_helper.to_array(x) == MAX for x in self.weights)
        step = self.constant([self.rng.choice([1, 1, 1, 2, 2 if is_open else -1])])
        return self.node("Slice", x, *bounds, self.constant([self.axis(value)]), step)

    def step_concat(self, x, value):
        return self.node("Concat", x, self.rng.choice([x, self.pick(value)]), axis=self.axis(value))

    def step_split(self, x, value):
        axis = self.axis(value)
        pieces = self.node(
            "Split", x, outputs=2, axis=axis, **({"num_outputs": 2} if self.opset >= 18 else {})
        )
        return self.rng.choice(
            [pieces[1], self.node("Concat", *pieces[:: self.rng.choice([1, -1])], axis=axis)]
        )

    def step_gather(self, x, value):
        picks = self.rng.choice([0, -1, [0], [0, 1], [1, 0], [[0], [-1]]])
        return self.node("Gather", x, self.constant(picks), axis=self.axis(value))

    def step_pad(self, x, value):
        return self.node(
            "Pad", x, self.constant([self.rng.choice([0, 0, 0, 1]) for _ in range(2 * value.ndim)])
        )

    def step_clip(self, x, value):
        return self.node(
            "Clip",
            x,
            *(self.constant(self.rng.choice(c), value.dtype) for c in ([-1, 0], [0, 1, 6])),
        )

    def step_reduce(self, x, value):
        op = self.rng.choice(
            ["ReduceSum", "ReduceMean" if value.dtype.kind == "f" else "ReduceSum", "ReduceMax"]
        )
        return self.with_axes(op, x, [self.axis(value)], keepdims=self.rng.randint(0, 1))

    def step_softmax(self, x, value):
        return self.node("Softmax", x, axis=self.axis(value))

    def step_linear(self, x, value):
        width = self.rng.choice([1, 2, 4])
        results = [
            self.node("MatMul", x, self.weight(value.shape[-1], width))
            for _ in range(self.rng.choice([1, 1, 3]))
        ]
        results = [self.node("Add", result, self.weight(width)) for result in results]
        return results[0] if len(results) == 1 else self.node("Max", *results)

    def step_product(self, x, value):
        perm = [*range(value.ndim - 2), value.ndim - 1, value.ndim - 2]
        return self.node("MatMul", x, self.node("Transpose", self.pick(value), perm=perm))

    def step_conv(self, x, value):
        kernel = [self.rng.randint(1, 2)] * (value.ndim - 2)
        result = self.node("Conv", x, self.weight(2, value.shape[1], *kernel))
        return self.rng.choice(
            [result, self.node("BatchNormalization", result, *(self.weight(2) for _ in range(4)))]
        )

    def step_channels_last(self, x, value):
        perm = [0, value.ndim - 1, *range(1, value.ndim - 1)]
        planes = self.node("Transpose", x, perm=perm)
        weights = self.weight(
            self.rng.choice([2, value.shape[-1]]), value.shape[-1], *[1] * (value.ndim - 2)
        )
        return self.node(
            "Transpose", self.node("Conv", planes, weights), perm=np.argsort(perm).tolist()
        )

    step_more_channels_last = step_channels_last

    def step_sum_of_slices(self, x, value):
        axis = self.axis(value)
        pieces = [
            self.node("Gather", x, self.constant(n), axis=axis)
            for n in range(self.rng.randint(2, 3))
        ]
        return functools.reduce(functools.partial(self.node, "Add"), pieces)

    def step_loop(self, x, value):
        n, kinds = (
            len(self.nodes),
            (TensorProto.INT64, TensorProto.BOOL, helper.np_dtype_to_tensor_dtype(value.dtype)),
        )
        ports = [
            helper.make_tensor_value_info(f"{name}{n}", kind, shape)
            for name, kind, shape in zip(("trip", "go", "old"), kinds, ([], [], None))
        ]
        body = [
            helper.make_node("Identity", [f"go{n}"], [f"more{n}"]),
            helper.make_node(
                self.rng.choice(["Add", "Sub", "Max"]),
                [f"old{n}", self.operand(value)],
                [f"new{n}"],
            ),
        ]
        graph = helper.make_graph(
            body,
            "body",
            ports,
            [onnx.ValueInfoProto(name=f"{name}{n}") for name in ("more", "new")],
        )
        return self.node(
            "Loop", self.constant(self.rng.randint(0, 2)), self.constant(True, bool), x, body=graph
        )

    def step_branch(self, x, value):
        def branch(op):
            name = f"{op}{len(self.nodes)}"
            return helper.make_graph(
                [helper.make_node(op, [x], [name])], name, [], [onnx.ValueInfoProto(name=name)]
            )

        test = self.node("Less", self.size_of(self.pick()), self.constant([3]))
        return self.node("If", test, then_branch=branch("Identity"), else_branch=branch("Neg"))


def valid_feeds(model):
    """ONNX Runtime concatenates empty tensors of any shape, and returns uninitialised memory."""
    joins = [node for node in model.graph.node if node.op_type == "Concat"]
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    names = {name for node in joins for name in node.input} - {
        tensor.name for tensor in model.graph.initializer
    }
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session, valid = runner(probe), []
    for feed in feeds_for(model):
        with contextlib.suppress(Exception):
            values = dict(
                zip((output.name for output in probe.graph.output), session.run(None, feed))
            )
            for node in joins:
                axis = node.attribute[0].i
                assert (
                    len(
                        {tuple(np.delete(values[n].shape, axis)) for n in node.input if n in values}
                    )
                    <= 1
                )
            for node in (x for x in model.graph.node if x.op_type.startswith("AddN")):
                assert len({feed[name].shape for name in node.input if name in feed}) <= 1
            valid.append(feed)
    return valid
