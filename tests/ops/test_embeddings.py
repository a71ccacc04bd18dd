import pytest
import torch
from torch.nn.functional import embedding_bag

from graphopt import BoundsError, GraphoptError, ops

QUANTIZED = torch.ops.quantized


def bags(rows=11, lengths=(3, 0, 1, 9, 0, 20, 0), seed=0):
    torch.manual_seed(seed)
    return torch.randint(rows, (sum(lengths),)), torch.tensor((0, *lengths[:-1])).cumsum(0)


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("mean", False), ("sum", True)])
@pytest.mark.parametrize(
    ("width", "lengths"), [(5, (3, 0, 1, 9, 0)), (300, (0, 2)), (16, (700, 1, 0, 300)), (4, (0, 0))]
)
def test_values_and_gradients_are_torchs(mode, weighted, width, lengths):
    indices, offsets = bags(4, lengths)
    table, shares = (
        torch.randn(6, width, requires_grad=True),
        torch.randn(len(indices), requires_grad=True),
    )
    leaves, outer = [table, shares][: 1 + weighted], torch.randn(len(lengths), width)
    results = [
        f(indices, table, offsets, mode=mode, per_sample_weights=shares if weighted else None)
        for f in (ops.embedding_bag, embedding_bag)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, leaves, outer) for y in results), rtol=1e-4, atol=3e-4
    )


def test_a_half_tables_gradient_is_summed_in_float32():
    table = torch.ones(2, 8, dtype=torch.float16, requires_grad=True)
    result = ops.embedding_bag(torch.zeros(1, 3000, dtype=torch.int32), table, mode="sum")
    result.backward(torch.ones_like(result))
    assert (result[0, 0], table.grad[0, 0], table.grad[1, 0]) == (3000, 3000, 0)


@pytest.mark.parametrize(
    ("name", "bits", "width"),
    [
        ("byte", 8, 64),
        ("byte", 8, 7),
        ("4bit", 4, 128),
        ("4bit", 4, 6),
        ("2bit", 2, 64),
        ("2bit", 2, 12),
    ],
)
def test_quantized_rows_are_read_as_torch_reads_them(name, bits, width):
    indices, offsets = bags()
    table, shares = (
        getattr(QUANTIZED, f"embedding_bag_{name}_prepack")(torch.randn(11, width)),
        torch.rand(len(indices)),
    )
    oracle = getattr(QUANTIZED, f"embedding_bag_{name}_rowwise_offsets")
    got = ops.embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=shares, bits=bits
    )
    torch.testing.assert_close(got, oracle(table, indices, offsets, per_sample_weights=shares))
    if bits < 8:
        padded = torch.cat([table[:, -4:], table[:, :-4], table[:, :5]], 1)
        got = ops.embedding_bag(
            indices, padded, offsets, mode="sum", bits=bits, layout="fbgemm", dim=width
        )
        torch.testing.assert_close(got, oracle(table, indices, offsets))


def test_many_tables_take_one_launch(launched):
    indices, offsets = zip(*(bags(5 + n, (n, 2, 0), n) for n in range(5)))
    tables = [
        torch.randn(5 + n, 8 * n + 4).to([torch.float32, torch.float16][n % 2]) for n in range(5)
    ]
    got = ops.embedding_bag(indices, tables, offsets)
    torch.testing.assert_close(
        got, list(map(embedding_bag, indices, tables, offsets)), rtol=2e-3, atol=2e-3
    )
    assert [x.stem for x in launched] == ["bounds", "embedding"]


def test_bad_indices_and_offsets_are_repaired_as_fbgemm_does(caplog, launched):
    table, indices, offsets = (
        torch.randn(4, 3),
        torch.tensor([1, -1, 7, 2, -2, 3]),
        torch.tensor([-5, 3, 9, 5]),
    )
    wanted = torch.stack([table[1] + table[0], table[2] + table[0] + table[3], 0 * table[0]])
    settings = {"mode": "sum", "include_last_offset": True}
    torch.testing.assert_close(
        ops.embedding_bag(indices, table, offsets, bounds="ignore", **settings), wanted
    )
    assert ([x.stem for x in launched], "bad" in caplog.text) == (["embedding"], False)
    torch.testing.assert_close(
        ops.embedding_bag(indices, table, offsets, bounds="warning", **settings), wanted
    )
    assert "index 7 at position 2 does not suit a size of 4; 5 are bad in all" in caplog.text
    with pytest.raises(BoundsError, match="offset 1 at position 2"):
        ops.embedding_bag(indices[:2], table, torch.tensor([0, 2, 1]))


def test_a_wrong_argument_is_named():
    indices, offsets = bags()
    with pytest.raises(GraphoptError, match="mode is 'max'"):
        ops.embedding_bag(indices, torch.ones(11, 2), offsets, mode="max")
    with pytest.raises(GraphoptError, match="a row of 8 bytes cannot hold"):
        ops.embedding_bag(indices, torch.ones(11, 8, dtype=torch.uint8), offsets)
