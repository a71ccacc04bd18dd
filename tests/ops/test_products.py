import pytest
import torch

from graphopt import GraphoptError, ops
from graphopt.rocm.table_files import add_rows
from graphopt.rocm.tables import Gemm, Row
from graphopt.runtime.launchers.choice import choose_launcher


def spread(scales, rows, columns, block=128):
    return scales.double().repeat_interleave(block, -1)[..., :columns].repeat_interleave(rows, -2)


def blockscaled(dtype, m, n, k, rows_a_scale=128):
    torch.manual_seed(0)
    x, w = ((torch.rand(shape) * 250 - 125).to(dtype) for shape in ((2, m, k), (n, k)))
    blocks = -(-k // 128)
    return x, w, torch.rand(2, m, blocks) / 50, torch.rand(-(-n // rows_a_scale), blocks) / 50


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize(
    ("m", "n", "k", "rows"),
    [(1, 1, 1, 1), (7, 130, 257, 128), (33, 19, 1000, 1), (3, 300, 100, 128), (0, 16, 256, 128)],
)
def test_the_blockscale_product_matches_float64_on_ragged_sizes(dtype, m, n, k, rows):
    x, w, x_scale, w_scale = blockscaled(dtype, m, n, k, rows)
    wanted = (x.double() * spread(x_scale, 1, k)) @ (w.double() * spread(w_scale, rows, k)[:n]).T
    got = ops.blockscale_gemm(x, w, x_scale, w_scale, dtype=torch.float32)
    torch.testing.assert_close(got, wanted.float(), rtol=1e-5, atol=2e-5)


def test_the_blockscale_product_takes_its_tiles_from_the_base_table(tmp_path, launched):
    gpu, gemm = choose_launcher().gpu, Gemm(48, 384, "int8", "int8", "blockscale")
    row = Row(gpu.arch, gpu.compute_units, 16, gemm, (16, 16, 64, 1, 1, 3), 3.0)
    add_rows(tmp_path / "base.csv", [row])
    assert ops.blockscale_gemm(*blockscaled(torch.int8, 2, 48, 384)).dtype == torch.bfloat16
    assert launched[0].programs == 3 * 3


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("dtype", "zeros"), [(torch.float32, True), (torch.float16, False)])
def test_the_weight_only_product_matches_float64(bits, dtype, zeros):
    torch.manual_seed(0)
    x, w = torch.randn(5, 150).to(dtype), torch.randint(256, (21, 5, 4 * bits), dtype=torch.uint8)
    scales, points = (
        (torch.rand(21, 5) / 2**bits).to(dtype),
        torch.randint(256, (21, -(-5 * bits // 8)), dtype=torch.uint8),
    )

    def unpacked(packed):
        return (
            torch.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
            .flatten(1)
            .double()
        )

    zero = spread(unpacked(points), 1, 150, 32) if zeros else 2 ** (bits - 1)
    wanted = x.double() @ ((unpacked(w)[:, :150] - zero) * spread(scales, 1, 150, 32)).T
    got = ops.weight_only_gemm(x, w, scales, points if zeros else None, bits=bits)
    torch.testing.assert_close(got, wanted.to(dtype), rtol=0, atol=1e-5 if zeros else 1e-2)


def test_a_wrong_operand_is_named():
    x, w, x_scale, w_scale = blockscaled(torch.int8, 2, 200, 256)
    with pytest.raises(
        GraphoptError, match=r"w_scale has shape \[1, 2\], but must have \[2, 2\] or \[200, 2\]"
    ):
        ops.blockscale_gemm(x, w, x_scale, w_scale[:1])
    with pytest.raises(GraphoptError, match="w has type float32"):
        ops.blockscale_gemm(x, w.float(), x_scale, w_scale)
    with pytest.raises(GraphoptError, match="x must be a torch tensor"):
        ops.blockscale_gemm(x.numpy(), w, x_scale, w_scale)
