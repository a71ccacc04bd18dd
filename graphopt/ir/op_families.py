"""Families of standard operators, by what a rewrite may assume about them."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNARY = _names("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu
    HardSigmoid HardSwish LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""")
"""These take one input, work element by element, and keep its type."""

PREDICATES = _names("IsInf IsNaN")
BINARY = _names("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Xor
""")
"""These take two or more inputs that broadcast together, and keep the first one's type."""

COMPARISONS = _names("Equal Greater GreaterOrEqual Less LessOrEqual")
ELEMENTWISE = UNARY | PREDICATES | BINARY | COMPARISONS | {"Cast", "Where"}
COMMUTATIVE = _names("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")
REDUCTIONS = _names("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
JUMPS = _names("""
    ArgMax ArgMin BitCast Ceil Cos Floor Hardmax Mod NonMaxSuppression NonZero Round Shrink Sign Sin
    Tan ThresholdedRelu TopK Unique ai.onnx.ml.Binarizer ai.onnx.ml.LabelEncoder
    ai.onnx.ml.OneHotEncoder ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier
    ai.onnx.ml.TreeEnsembleRegressor
""")
"""An input's last bit can change these results outright; a wave's, if its phase is large."""

SATURATING = _names("""
    Clip HardSigmoid Max Min Pad ReduceMax ReduceMin Relu ScatterElements ScatterND Sigmoid Tanh
""")
"""These give one exact number, such as 0, for a whole range of inputs."""

QUANTIZERS = _names("DequantizeLinear DynamicQuantizeLinear QuantizeLinear")
FLAGS = _names("""
    allowzero antialias ceil_mode count_include_pad exclude_outside exclusive fmod interleaved
    is_causal keepdims largest new_axis noop_with_empty_axes reverse select_last_index
    training_mode upper
""")
"""These attributes must be 0 or 1. For transA and transB, any other number means 1."""
