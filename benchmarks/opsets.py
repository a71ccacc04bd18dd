"""Takes each of ONNX's node tests to other opsets: python benchmarks/opsets.py [--list]

graphopt and `onnx.version_converter` get the same models. A result is *right* if it passes ONNX's
full check, has no attribute value that its opset lacks, and gives the test's stored outputs in
ONNX Runtime or `onnx.reference`. A test counts only if the untouched model is right in that sense.
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx.version_converter

import graphopt

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.node_tests import NodeTest, node_tests, verdict_on

OPSETS = (11, 13, 17, 21, onnx.defs.onnx_opset_version())
VERDICTS = ("right", "refused", "invalid", "wrong", "cannot be run")
Convert = Callable[[onnx.ModelProto, int], onnx.ModelProto]
TOOLS: dict[str, tuple[Convert, type[Exception]]] = {
    "graphopt": (
        lambda model, opset: graphopt.optimize(model, opset=opset, check=False),
        graphopt.UnsupportedError,
    ),
    "version_converter": (onnx.version_converter.convert_version, Exception),
}


def judged(tool: str, test: NodeTest, opset: int) -> tuple[str, str]:
    convert, refusal = TOOLS[tool]
    try:
        result = convert(test.model, opset)
    except refusal as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", f"it crashed: {error!r}"
    return verdict_on(result, test)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opsets", type=int, nargs="+", default=OPSETS)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--match", default="", help="take only the tests with this in their names")
    parser.add_argument("--weights", action="store_true", help="make all inputs but one constant")
    parser.add_argument("--dynamic", action="store_true", help="free the first input's sizes")
    parser.add_argument("--list", action="store_true", help="print each result that is not right")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: Counter[tuple[int, str, str]] = Counter()

    def chosen() -> Iterator[NodeTest]:
        for test in node_tests():
            if re.search(options.match, test.name):
                varied = test.with_weights() if options.weights else test
                yield varied.with_unknown_sizes() if options.dynamic else varied

    for test in (x for x in chosen() if verdict_on(x.model, x)[0] == "right"):
        for opset in options.opsets:
            for tool in options.tools:
                verdict, reason = judged(tool, test, opset)
                counts[opset, tool, verdict] += 1
                if options.list and verdict != "right":
                    print(tool, opset, verdict, test.name, reason[:300], sep="\t", flush=True)
    print("| Opset | Tool |", " | ".join(map(str.capitalize, VERDICTS)), "|")
    print("|---" * (2 + len(VERDICTS)) + "|")
    for opset in options.opsets:
        for tool in options.tools:
            cells = (f"{counts[opset, tool, verdict]:,}" for verdict in VERDICTS)
            print(f"| {opset} | {tool} |", " | ".join(cells), "|")
    return any(tool == "graphopt" and verdict in VERDICTS[2:4] for _, tool, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
