"""Which of our rules do the work of each pass of onnxsim and onnxslim."""

from __future__ import annotations

from collections.abc import Iterable

from graphopt.errors import GraphoptError, UnsupportedError, quote, suggestion
from graphopt.passes.catalog import catalog

FOLDING = frozenset({"fold_constants", "known_integers"})
_SHARING = frozenset({"common_subexpression", "same_sizes", "share_weights"})
_ALWAYS_ON = ("dead_node_elimination", "eliminate_deadend", "eliminate_unused_initializer")
_CHANNELS = "channel_constant_into_weights scale_into_projection"
_SIZES = "known_integers read_sizes_directly concatenate_sizes"
# An empty entry is a rewrite that we never make.
_RULES = {
    "nop": "",
    "eliminate_common_subexpression": "common_subexpression same_sizes",
    "eliminate_consecutive_idempotent_ops": "idempotent reshape_chain clip_chain",
    "eliminate_duplicate_initializer": "share_weights",
    "eliminate_identity": "identity",
    "eliminate_if_with_const_cond": "constant_branch",
    "eliminate_nop_cast": "same_type cast_chain",
    "eliminate_nop_concat": "single_operand",
    "eliminate_nop_dropout": "inference_dropout",
    "eliminate_nop_expand": "same_shape implicit_broadcast",
    "eliminate_nop_flatten": "same_shape",
    "eliminate_nop_monotone_argmax": "",
    "eliminate_nop_pad": "no_padding",
    "eliminate_nop_reshape": "same_shape",
    "eliminate_nop_split": "single_piece",
    "eliminate_nop_transpose": "same_order",
    "eliminate_nop_with_unit": "neutral_operand float_plus_zero",
    "eliminate_shape_gather": _SIZES,
    "eliminate_shape_op": _SIZES,
    "eliminate_slice_after_shape": _SIZES,
    "extract_constant_to_initializer": "lift_constant",
    "fuse_add_bias_into_conv": "channel_constant_into_weights",
    "fuse_bn_into_conv": "batch_norm_into_weights",
    "fuse_concat_into_reshape": "constant_reshape_target",
    "fuse_consecutive_concats": "flatten_concat",
    "fuse_consecutive_log_softmax": "fuse_log_softmax",
    "fuse_consecutive_reduce_unsqueeze": "reshape_into_reduction",
    "fuse_consecutive_slices": "slice_chain",
    "fuse_consecutive_squeeze_unsqueeze": "reshape_chain",
    "fuse_consecutive_squeezes": "reshape_chain",
    "fuse_consecutive_transposes": "transpose_chain cancel_transposes choose_layout",
    "fuse_consecutive_unsqueezes": "reshape_chain",
    "fuse_matmul_add_bias_into_gemm": "matmul_add_to_gemm flatten_rows",
    "fuse_pad_into_conv": "pad_into_conv",
    "fuse_pad_into_pool": "pad_into_average_pool pad_into_max_pool",
    "fuse_qkv": "merge_projections",
    "fuse_transpose_into_gemm": "transpose_into_gemm",
    "rewrite_where": "where_not",
    "constant_folding": " ".join(FOLDING),
    "subexpression_elimination": "common_subexpression same_sizes",
    "weight_tying": "share_weights",
    "EliminationConcat": "flatten_concat single_operand",
    "EliminationReshape": "reshape_chain",
    "EliminationReshapeAs": "constant_reshape_target read_sizes_directly",
    "EliminationSlice": "slice_chain",
    "EliminationTranspose": "transpose_chain cancel_transposes choose_layout",
    "EliminationTransposeAsReshape": "reshape_chain",
    "EliminationTransposeViewTranspose": "transpose_between_reshapes",
    "EliminationUnsqueeze": "reshape_chain",
    "FusionConcatReshape": "constant_reshape_target",
    "FusionConvAdd": "channel_constant_into_weights",
    "FusionConvBN": "batch_norm_into_weights",
    "FusionConvMul": "channel_constant_into_weights",
    "FusionConvTransposeAdd": "channel_constant_into_weights",
    "FusionConvTransposeBN": "batch_norm_into_weights",
    "FusionConvTransposeMul": "channel_constant_into_weights",
    "FusionGemm": "matmul_add_to_gemm transpose_into_gemm flatten_rows",
    "FusionGemmAdd": _CHANNELS,
    "FusionGemmMul": _CHANNELS,
    "FusionPadConv": "pad_into_conv",
    "FusionReduce": "reshape_into_reduction",
}


def all_but_folding() -> set[str]:
    """TensorFlow's AddN has to be spelled in ONNX, whatever else is left out."""
    return {entry.name for entry in catalog()} - FOLDING - {"lift_constant", "addn_to_reduce_sum"}


def rules_for(passes: Iterable[str]) -> set[str]:
    """Our own rules' names are taken too."""
    known = {entry.name: {entry.name} for entry in catalog()}
    known |= {name: set(rules.split()) for name, rules in _RULES.items()}
    known["graph_fusion"] = all_but_folding() - _SHARING
    found: set[str] = set()
    for name in passes:
        if name in _ALWAYS_ON:
            raise UnsupportedError(f"{quote(name)} cannot be left out: unused nodes always go")
        if name not in known:
            raise GraphoptError(f"there is no pass named {quote(name)}{suggestion(name, known)}")
        found |= known[name]
    return found
