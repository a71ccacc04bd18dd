"""Runs a TensorFlow model in TensorFlow itself, if that is installed."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.accuracy.backends.runners import Backend, Runner
from graphopt.accuracy.inputs.cases import Feed
from graphopt.errors import GraphoptError, UnsupportedError, cause
from graphopt.parsers.source import Source
from graphopt.parsers.text import is_binary


def tensorflow_backend(source: Source) -> Backend:
    """It runs the source's own file. The converted model only says which tensors are wanted."""
    if source.tensorflow is None:
        raise GraphoptError("only a TensorFlow model's own file can run in TensorFlow")
    path, kind = source.tensorflow
    try:
        tf = importlib.import_module("tensorflow")
    except ImportError:
        raise UnsupportedError("TensorFlow is not installed") from None

    def open_(model: ir.Model, _: Path | None) -> Runner:
        try:
            if kind == "SavedModel":
                return _signature_runner(tf, path.parent, source.signature)
            return _graph_runner(tf, path, [value.name or "" for value in model.graph.outputs])
        except Exception as error:
            raise UnsupportedError(f"TensorFlow cannot load it: {cause(error)}") from None

    return Backend("TensorFlow", open_, draws_alike=False)


def _signature_runner(tf: Any, folder: Path, signature: str | None) -> Runner:
    loaded = tf.saved_model.load(str(folder))

    def run(feed: Feed) -> Mapping[str, Any]:
        known = loaded.signatures
        function = known.get(signature or "serving_default") or next(iter(known.values()))
        results = function(**{name: tf.constant(value) for name, value in feed.items()})
        return {name: _array(value) for name, value in results.items()}

    return run


def _graph_runner(tf: Any, path: Path, names: list[str]) -> Runner:
    from google.protobuf import text_format

    from graphopt.parsers.tensorflow.tables import FILLS_TABLE

    message, graph, fetches = tf.compat.v1.GraphDef(), tf.Graph(), {}
    if is_binary(path):
        message.ParseFromString(path.read_bytes())
    else:
        text_format.Parse(path.read_text("utf-8-sig"), message)
    with graph.as_default():
        tf.import_graph_def(message, name="")
    for name in names:
        with suppress(KeyError, ValueError):  # The conversion has values of its own.
            fetches[name] = graph.get_tensor_by_name(name)
    session = tf.compat.v1.Session(graph=graph)
    session.run([op for op in graph.get_operations() if op.type in FILLS_TABLE])
    return lambda feed: {name: _array(x) for name, x in session.run(fetches, feed).items()}


def _array(value: Any) -> Any:
    """TensorFlow's strings are bytes, and every other backend's are text."""
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.kind not in "OS":
        return array
    return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
