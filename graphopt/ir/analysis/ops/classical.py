"""The operators of `ai.onnx.ml`: encoders, scalers, linear models, SVMs and trees.

Their specification leaves many shapes open, so these are the ones that ONNX Runtime returns.
"""

from __future__ import annotations

import onnx_ir as ir

from graphopt.ir.analysis.facts import Facts
from graphopt.ir.analysis.ops.network import like_input
from graphopt.ir.analysis.registry import Result, contrib, infers
from graphopt.ir.dtypes import BY_NUMBER, FLOAT, INT64
from graphopt.ir.io.extras import VerbatimType
from graphopt.ir.nodes import attr, operand
from graphopt.ir.symbolic.polynomial import Dim, product

DOMAIN = "ai.onnx.ml"
_STRING = ir.DataType.STRING
_LISTED_TYPES = {"strings": _STRING, "int64s": INT64, "floats": FLOAT}
_CAST_TYPES = {"TO_FLOAT": FLOAT, "TO_INT64": INT64, "TO_STRING": _STRING}

infers(*contrib("Binarizer Imputer", DOMAIN))(like_input)


@infers(*contrib("Normalizer Scaler", DOMAIN))
def rescaled(facts: Facts, node: ir.Node) -> Result:
    if len(scales := attr(node, "scale", ())) > 1:
        _expect_features(facts, node, len(scales))
    return Result(FLOAT, facts.shape(node.inputs[0]))


@infers(*contrib("CategoryMapper LabelEncoder", DOMAIN))
def mapped(facts: Facts, node: ir.Node) -> Result:
    """A node that lists no values maps strings to integers, and integers to strings."""
    x, table = facts[node.inputs[0]], attr(node, "values_tensor")
    listed = [dtype for kind, dtype in _LISTED_TYPES.items() if f"values_{kind}" in node.attributes]
    if table is not None or listed:
        return Result(listed[0] if table is None else table.dtype, x.shape)
    return Result(x.dtype and (INT64 if x.dtype == _STRING else _STRING), x.shape)


@infers(*contrib("OneHotEncoder", DOMAIN))
def one_hot(facts: Facts, node: ir.Node) -> Result:
    shape = facts.shape(node.inputs[0])
    categories = attr(node, "cats_int64s") or attr(node, "cats_strings")
    return Result(FLOAT, None if shape is None else (*shape, len(categories)))


@infers(*contrib("ArrayFeatureExtractor", DOMAIN))
def picked_features(facts: Facts, node: ir.Node) -> Result:
    """Runtimes make a row of what they pick from a vector, where ONNX's inference has a vector."""
    x, picks = facts[node.inputs[0]], facts.shape(node.inputs[1])
    if x.shape is None or len(x.shape) < 2:
        return Result(x.dtype)
    return Result(x.dtype, (*x.shape[:-1], None if picks is None else product(picks)))


@infers(*contrib("FeatureVectorizer", DOMAIN))
def joined_features(facts: Facts, node: ir.Node) -> Result:
    return Result(FLOAT, (_rows(facts, node), sum(attr(node, "inputdimensions"))))


@infers(*contrib("DictVectorizer", DOMAIN))
def dictionary_row(_: Facts, node: ir.Node) -> Result:
    kind, dtype = operand(node, 0).type, None
    if isinstance(kind, VerbatimType):
        dtype = BY_NUMBER.get(kind.proto.map_type.value_type.tensor_type.elem_type)
    keys = attr(node, "string_vocabulary") or attr(node, "int64_vocabulary")
    return Result(dtype, (1, len(keys)))


@infers(*contrib("CastMap", DOMAIN))
def map_row(_: Facts, node: ir.Node) -> Result:
    length = attr(node, "max_map", 1) if attr(node, "map_form") == "SPARSE" else None
    return Result(_CAST_TYPES[attr(node, "cast_to", "TO_FLOAT")], (1, length))


@infers(*contrib("ZipMap", DOMAIN))
def list_of_maps(_: Facts, __: ir.Node) -> Result:
    return Result()


@infers(*contrib("LinearClassifier", DOMAIN))
def linear_classifier(facts: Facts, node: ir.Node) -> list[Result]:
    """One line between two classes gives a score for each."""
    lines = len(attr(node, "intercepts", ()))
    if lines:
        _expect_features(facts, node, len(attr(node, "coefficients")) // lines)
    return _classified(facts, node, 2 if lines == 1 and _classes(node) == 2 else lines or None)


@infers(*contrib("SVMClassifier", DOMAIN))
def svm_classifier(facts: Facts, node: ir.Node) -> list[Result]:
    """Support vectors that give no probabilities score each pair of classes."""
    classes, vectors = _classes(node), sum(attr(node, "vectors_per_class", ()))
    if vectors:
        _expect_features(facts, node, len(attr(node, "support_vectors")) // vectors)
    by_pair = vectors and not attr(node, "prob_a")
    return _classified(facts, node, max(classes * (classes - 1) // 2, 2) if by_pair else classes)


@infers(*contrib("TreeEnsembleClassifier", DOMAIN))
def tree_classifier(facts: Facts, node: ir.Node) -> list[Result]:
    return _classified(facts, node, _classes(node))


@infers(*contrib("LinearRegressor", DOMAIN))
def linear_regressor(facts: Facts, node: ir.Node) -> Result:
    targets = attr(node, "targets", 1)
    _expect_features(facts, node, len(attr(node, "coefficients")) // targets)
    return Result(FLOAT, (_rows(facts, node), targets))


@infers(*contrib("SVMRegressor", DOMAIN))
def svm_regressor(facts: Facts, node: ir.Node) -> Result:
    if vectors := attr(node, "n_supports", 0):
        _expect_features(facts, node, len(attr(node, "support_vectors")) // vectors)
    return Result(FLOAT, (_rows(facts, node), 1))


@infers(*contrib("TreeEnsemble TreeEnsembleRegressor", DOMAIN))
def tree_regressor(facts: Facts, node: ir.Node) -> Result:
    dtype = facts.dtype(node.inputs[0]) if node.op_type == "TreeEnsemble" else FLOAT
    return Result(dtype, (_rows(facts, node), attr(node, "n_targets")))


def _rows(facts: Facts, node: ir.Node) -> Dim | None:
    """A vector is one row."""
    shape = facts.shape(node.inputs[0])
    return None if not shape else 1 if len(shape) == 1 else shape[0]


def _expect_features(facts: Facts, node: ir.Node, count: int) -> None:
    if (shape := facts.shape(node.inputs[0])) and len(shape) <= 2:
        facts.expect_equal(shape[-1], count)


def _classes(node: ir.Node) -> int:
    labels = (attr(node, f"classlabels_{kind}", ()) for kind in ("strings", "ints", "int64s"))
    return max(map(len, labels))


def _classified(facts: Facts, node: ir.Node, scores: int | None) -> list[Result]:
    rows, dtype = _rows(facts, node), _STRING if attr(node, "classlabels_strings") else INT64
    return [Result(dtype, (rows,)), Result(FLOAT, (rows, scores))]
