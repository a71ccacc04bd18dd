"""Plants faults one at a time, and asks the checker: python benchmarks/faults.py FOLDER [WORD ...]

A fault counts if the check fails and names its place. First, each network is checked as it is.
"""

from __future__ import annotations

import argparse
import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
from networks import NETWORKS, fetch

import graphopt
from graphopt.ir.nodes import attr, attribute_of, describe
from graphopt.lowering.emit import lanes, writer
from graphopt.lowering.frontend.ops import LOWERINGS, sweeps
from graphopt.lowering.loop_ir import special
from graphopt.passes.rules import RULES

Change = Callable[[ir.Node], object]


def attribute(name: str, value: Any) -> Change:
    return lambda node: node.attributes.add(attribute_of(name, value))


def operator(op: str) -> Change:
    return lambda node: setattr(node, "op_type", op)


def weight(index: int, change: Callable[[Any], Any]) -> Change:
    """The node gets a changed copy, under the same name where no other node reads it."""

    def apply(node: ir.Node) -> None:
        old = node.inputs[index]
        tensor = old.const_value or attr(old.producer(), "value")
        new = ir.Value(
            name=f"{old.name} changed", const_value=ir.tensor(np.array(change(tensor.numpy())))
        )
        node.graph.register_initializer(new)
        node.replace_input_with(index, new)

    return apply


def swapped(node: ir.Node) -> None:
    first, second = node.inputs
    node.replace_input_with(0, second)
    node.replace_input_with(1, first)


def in_float16(node: ir.Node) -> None:
    """The operand is scaled up on its way through float16, and back."""
    graph, value = node.graph, node.inputs[0]
    scale = ir.Value(name="large", const_value=ir.tensor(np.float32(3e4)))
    graph.register_initializer(scale)
    for op, others, to in (
        ("Mul", [scale], {}),
        ("Cast", [], {"to": 10}),
        ("Cast", [], {"to": 1}),
        ("Div", [scale], {}),
    ):
        made = ir.node(op, [value, *others], to, name="overflow" if to == {"to": 10} else None)
        graph.insert_before(node, made)
        value = made.outputs[0]
    node.replace_input_with(0, value)


# The network, the operator and which of its nodes, and the fault.
IN_MODELS: list[tuple[str, str, int, str, Change]] = [
    ("minilm", "Softmax", 2, "a wrong axis", attribute("axis", 2)),
    ("minilm", "MatMul", 8, "a transposed weight", weight(1, np.transpose)),
    ("minilm", "Erf", 4, "another operator", operator("Tanh")),
    ("minilm", "Sub", 5, "swapped operands", swapped),
    ("minilm", "MatMul", 15, "a float16 overflow", in_float16),
    ("vit", "LayerNormalization", 0, "a wrong epsilon", attribute("epsilon", 1e-3)),
    ("vit", "LayerNormalization", 9, "a wrong axis", attribute("axis", 1)),
    ("resnet50", "Conv", 12, "a flipped kernel", weight(1, lambda w: w[..., ::-1] * 1.02)),
    ("resnet50", "MaxPool", 0, "wrong padding", attribute("pads", [0, 0, 1, 1])),
    ("resnet50", "BatchNormalization", 20, "a wrong epsilon", attribute("epsilon", 1e-3)),
    ("unet", "Conv", 3, "wrong padding", attribute("pads", [2, 1, 0, 1])),
    (
        "unet",
        "Resize",
        2,
        "other coordinates",
        attribute("coordinate_transformation_mode", "align_corners"),
    ),
    ("unet", "InstanceNormalization", 3, "a wrong epsilon", attribute("epsilon", 1e-2)),
    ("distilgpt2", "Gemm", 9, "a wrong alpha", attribute("alpha", 1.01)),
    ("distilgpt2", "Pow", 3, "a wrong exponent", weight(1, lambda w: w - 1)),
    ("smollm2", "Neg", 21, "a lost sign", operator("Identity")),
    (
        "whisper-encoder",
        "Conv",
        1,
        "one wrong bias",
        weight(2, lambda w: w + (np.arange(len(w)) == 7).astype(w.dtype)),
    ),
    ("minilm-int8", "MatMulInteger", 7, "a transposed weight", weight(1, np.transpose)),
    ("piper", "LeakyRelu", 5, "a wrong slope", attribute("alpha", 0.2)),
]


@contextmanager
def wrong_rule(name: str, spoil: Callable[[list[ir.Node]], object]) -> Iterator[None]:
    """`spoil` gets the nodes that the rule has made."""
    rule = RULES[name]

    def apply(b: Any, *inputs: Any) -> Any:
        outcome = rule.apply(b, *inputs)
        if b.new_nodes:
            spoil(b.new_nodes)
        return outcome

    with patch.dict(RULES, {name: dataclasses.replace(rule, apply=apply)}):
        yield


def last(change: Change) -> Callable[[list[ir.Node]], object]:
    return lambda nodes: change(nodes[-1])


def each_of(op: str, change: Change) -> Callable[[list[ir.Node]], object]:
    return lambda nodes: [change(node) for node in nodes if node.op_type == op]


def rule_fault(name: str, op: str, change: Change) -> tuple[str, Callable[[], Any]]:
    return name, partial(wrong_rule, name, each_of(op, change))


def shifted_place(sweep: sweeps.Sweep, output: Any, tap: Any) -> Any:
    return output * sweep.stride + tap * sweep.dilation - sweep.before + (sweep.stride > 1)


# The network, the backend, the fault, a word of the culprit, and how to plant it.
IN_OUR_PIPELINE: list[tuple[str, str | None, str, str, Callable[[], Any]]] = [
    (
        "resnet50",
        None,
        "a rule loses a stride",
        *rule_fault("batch_norm_into_weights", "Conv", attribute("auto_pad", "VALID")),
    ),
    (
        "minilm",
        None,
        "a rule splits another axis",
        *rule_fault("merge_projections", "Split", attribute("axis", 1)),
    ),
    (
        "unet",
        "triton",
        "a rule takes a wrong epsilon",
        *rule_fault("fuse_group_norm", "GroupNormalization", attribute("epsilon", 0.1)),
    ),
    (
        "minilm",
        "triton",
        "a rule loses attention's scale",
        *rule_fault("fuse_attention", "Attention", attribute("scale", 1.0)),
    ),
    (
        "minilm",
        "triton",
        "a lowering takes another function",
        "Gelu",
        lambda: patch.dict(LOWERINGS, Gelu=LOWERINGS["Swish"]),
    ),
    (
        "unet",
        "triton",
        "a kernel's sigmoid is wrong",
        "Swish",
        lambda: patch.object(special, "sigmoid", special.softplus),
    ),
    (
        "unet",
        "triton",
        "a pooling window is shifted",
        "MaxPool",
        lambda: patch.object(sweeps.Sweep, "place", shifted_place),
    ),
    (
        "minilm",
        "triton",
        "masked lanes join a sum",
        "LayerNormalization",
        lambda: patch.object(lanes, "neutral", lambda *_: 1),
    ),
    (
        "minilm",
        "triton",
        "a kernel's minus is a plus",
        "kernel",
        lambda: patch.dict(writer._INFIX, sub="+"),
    ),
]


def model_fault(path: Path, op: str, number: int, change: Change) -> tuple[Any, str]:
    model = graphopt.load(path)
    node = [x for x in model.graph if x.op_type == op][number]
    change(node)
    return graphopt.check(path, model), "'overflow'" if change is in_float16 else describe(node)


def one_output_of_several(path: Path) -> tuple[Any, str]:
    models = [graphopt.load(path) for _ in range(2)]
    for model, op in zip(models, ("Relu", "Abs")):
        side = ir.node(op, [model.graph.node(len(model.graph) // 2).outputs[0]], name="side")
        side.outputs[0].name = "side"
        model.graph.append(side)
        model.graph.outputs.insert(0, side.outputs[0])
    return graphopt.check(*models), "'side'"


def pipeline_fault(path: Path, backend: str | None, word: str, plant: Any) -> tuple[Any, str]:
    small = {
        name: value[:1, ..., :16] for name, value in np.load(path.with_suffix(".1.npz")).items()
    }
    with plant():
        return graphopt.check(path, backend=backend, feed=small if backend else None), word


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the networks are kept")
    parser.add_argument("words", nargs="*", help="run only the rows that have one of these")
    arguments = parser.parse_args()
    logging.getLogger("graphopt").addFilter(lambda record: "interpreter" not in record.msg)
    paths = {name: fetch(arguments.folder, name) for name in NETWORKS}
    trials = [
        (name, "none", lambda x=path: (graphopt.check(x), None)) for name, path in paths.items()
    ]
    trials += [
        (x, f"{op}: {what}", partial(model_fault, paths[x], op, n, how))
        for x, op, n, what, how in IN_MODELS
    ]
    trials.append(
        ("unet", "one wrong output of two", partial(one_output_of_several, paths["unet"]))
    )
    trials += [
        (x, what, partial(pipeline_fault, paths[x], backend, *how))
        for x, backend, what, *how in IN_OUR_PIPELINE
    ]
    print("| Network | Fault | Right | The checker says |\n|---|---|---|---|")
    for name, fault, run in trials:
        if not arguments.words or any(word in f"{name} {fault}" for word in arguments.words):
            result, place = run()
            named = result.culprit and (
                result.culprit.nodes[:1] if result.culprit.kind == "node" else [str(result.culprit)]
            )
            right = result.ok if place is None else bool(named) and place in named[0]
            print(
                f"| {name} | {fault} | {'yes' if right else 'NO'} | {result.culprit or result} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
