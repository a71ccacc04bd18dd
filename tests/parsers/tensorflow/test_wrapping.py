"""Integer reductions wrap around, as TensorFlow's do."""

import numpy as np
import pytest

import graphopt
from graphopt.ir.io.serialize import to_proto
from tests.support import assert_same, run

GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_KIND } }
       attr { key: "shape" value { shape { dim { size: -1 } dim { size: 3 } } } } }
node { name: "axis" op: "Const" attr { key: "dtype" value { type: DT_INT32 } }
       attr { key: "value" value { tensor { dtype: DT_INT32 tensor_shape { } int_val: -1 } } } }
node { name: "y" op: "OP" input: "x" input: "axis" attr { key: "T" value { type: DT_KIND } }
       attr { key: "keep_dims" value { b: KEEP } } }
"""


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("kind", ["int32", "int64"])
@pytest.mark.parametrize(("op", "reduction"), [("Sum", np.sum), ("Prod", np.prod)])
def test_a_reduction_of_hashes(op, reduction, kind, keep, tmp_path):
    text = GRAPH.replace("KIND", kind.upper()).replace("OP", op).replace("KEEP", str(keep).lower())
    (path := tmp_path / "graph.pbtxt").write_text(text)
    x = np.random.default_rng(0).integers(np.iinfo(kind).min, np.iinfo(kind).max, (50, 3), kind)
    results = run(to_proto(graphopt.optimize(path)), {"x:0": x})
    assert_same(results, [reduction(x, -1, kind, keepdims=keep)])
