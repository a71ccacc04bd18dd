"""graphopt's kernels as functions on torch tensors. With no GPU they are interpreted."""

from graphopt.rocm.toolchain import require_triton

require_triton()

from graphopt.ops.products import blockscale_gemm, weight_only_gemm  # noqa: E402

__all__ = ["blockscale_gemm", "weight_only_gemm"]
