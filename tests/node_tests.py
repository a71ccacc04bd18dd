"""ONNX's node tests, and the verdict on a model that claims to compute one of them."""

import copy
import re
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from graphopt.ir.nodes import schema_of, walk
from graphopt.ir.ort import newest_opset, open_session, run_session


class NodeTest(NamedTuple):
    name: str
    model: onnx.ModelProto
    feed: dict
    wanted: list

    def with_weights(self):
        """Returns the test with every tensor input but the first as a constant."""
        model, feed = copy.deepcopy(self.model), dict(self.feed)
        model.ir_version = max(model.ir_version, 4)
        for port in list(model.graph.input)[1:]:
            if port.type.HasField("tensor_type"):
                weight = onnx.numpy_helper.from_array(feed.pop(port.name), port.name)
                model.graph.initializer.append(weight)
                model.graph.input.remove(port)
        return self._replace(model=model, feed=feed)

    def with_unknown_sizes(self):
        """Returns the test with the first input's sizes left open."""
        model = copy.deepcopy(self.model)
        for port in (*model.graph.input[:1], *model.graph.output):
            for size in port.type.tensor_type.shape.dim:
                size.Clear()
        return self._replace(model=model)


@cache
def node_tests():
    """Returns the tests of ONNX's own domain."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [
        NodeTest(
            case.name,
            case.model,
            {port.name: _plain(x) for port, x in zip(case.model.graph.input, case.data_sets[0][0])},
            [_plain(x) for x in case.data_sets[0][1]],
        )
        for case in cases
        if not any(entry.domain for entry in case.model.opset_import)
    ]


def verdict_on(model, test):
    """Returns `right`, `invalid`, `wrong` or `cannot be run`, and the reason.

    A runtime that has the test's own model wrong cannot convict another.
    """
    if fault := invalidity(model):
        return "invalid", fault
    verdict = "cannot be run", ""
    for run in (_in_onnx_runtime, _in_reference):
        if (outcome := _outcome(run, model, test)) is True:
            return "right", ""
        if outcome is False and _outcome(run, test.model, test) is not False:
            verdict = "wrong", run.__name__
        elif outcome:
            verdict = verdict[0], f"{verdict[1]} {outcome}"
    return verdict


def _outcome(run, model, test):
    """Returns whether the results are the stored ones, or else why there are none."""
    try:
        with np.errstate(all="ignore"):
            return bool(_same(run(model, test.feed), test.wanted))
    except Exception as error:
        return " ".join(repr(error).split())[:150]


def invalidity(model):
    """ONNX's checker does not look at an attribute's value, so its description must name it."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())
    opset = next((entry.version for entry in model.opset_import if not entry.domain), 0)
    for node in (node for node in model.graph.node if not node.domain):
        schema = onnx.defs.get_schema(node.op_type, opset)
        for attribute in node.attribute:
            if attribute.type == attribute.STRING and re.search("mode|reduction", attribute.name):
                described = schema.attributes[attribute.name].description + (schema.doc or "")
                if attribute.s.decode() not in described:
                    return f"{node.op_type} has no {attribute.name} {attribute.s.decode()}"
    return None


def _in_onnx_runtime(model, feed):
    """ONNX Runtime refuses the newest opset, even where no operator of the model changed in it."""
    used = {node.op_type for node in walk(ir.from_proto(model).graph)}
    for entry in model.opset_import if newest_opset() < onnx.defs.onnx_opset_version() else ():
        if all(schema_of(op, entry.version).since_version <= newest_opset() for op in used):
            model = copy.deepcopy(model)
            model.opset_import[0].version = min(entry.version, newest_opset())
            model.ir_version = min(model.ir_version, 13)
    return list(run_session(open_session(model.SerializeToString(), threads=1), feed).values())


def _in_reference(model, feed):
    return list(ReferenceEvaluator(model).run(None, feed))


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _same(got, want):
    if isinstance(want, list):
        return isinstance(got, list) and len(got) == len(want) and all(map(_same, got, want))
    if got is None or want is None:
        return got is want
    got, want = np.asarray(got), np.asarray(want)
    if want.dtype.kind in "OSU":
        return got.tolist() == want.tolist()
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if want.dtype.kind in "biu":
        return np.array_equal(got, want)
    relative, absolute = (1e-3, 1e-5) if want.dtype.itemsize > 2 else (2e-2, 2e-3)
    return np.allclose(got.astype(complex), want.astype(complex), relative, absolute, True)
