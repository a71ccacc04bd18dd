"""graphopt's kernels as functions on torch tensors. With no GPU they are interpreted."""

from graphopt.rocm.toolchain import require_triton

require_triton()

from graphopt.ops.embeddings import embedding_bag  # noqa: E402
from graphopt.ops.products import blockscale_gemm, weight_only_gemm  # noqa: E402
from graphopt.ops.sequences import causal_conv1d, gated_delta_rule  # noqa: E402

__all__ = [
    "blockscale_gemm",
    "causal_conv1d",
    "embedding_bag",
    "gated_delta_rule",
    "weight_only_gemm",
]
