"""A capture records addresses and sizes, and refuses what HIP refuses."""

import pytest
import torch

from tests.emulator import CaptureFault, Graph


def test_nothing_runs_until_a_replay_which_reads_the_memory_as_it_is_then():
    source, target = torch.zeros(4), torch.ones(8)
    with Graph().capture() as graph:
        target[2:6].copy_(source)
    assert target.tolist() == [1] * 8
    for number in (5, 7):
        source.fill_(number)
        graph.replay()
        assert target.tolist() == [1, 1, *[number] * 4, 1, 1]


def test_a_replay_keeps_to_the_addresses_and_sizes_of_the_capture():
    memory, seen = torch.arange(8.0), []
    view = memory[:3]
    with Graph().capture() as graph:
        graph.record(lambda x, size: seen.append((x.tolist(), size)), view, 3)
    view.set_(memory[4:])
    graph.replay()
    assert seen == [([0, 1, 2], 3)]


def test_a_replay_into_freed_memory_is_a_fault():
    target = torch.ones(4)
    with Graph().capture() as graph:
        target.zero_()
    del target
    with pytest.raises(CaptureFault, match="16 bytes that have been freed"):
        graph.replay()


@pytest.mark.parametrize(
    "read",
    [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, bool, int],
)
@pytest.mark.parametrize("has_pool", [False, True])
def test_the_host_may_not_read(read, has_pool):
    x = torch.ones(1)
    with pytest.raises(CaptureFault, match="the host reads"), Graph(has_pool=has_pool).capture():
        read(x)


@pytest.mark.parametrize(
    "allocate", [torch.clone, torch.empty_like, lambda x: x.T.contiguous(), lambda x: x + 1]
)
def test_nothing_may_be_allocated(allocate):
    x = torch.ones(2, 2)
    with pytest.raises(CaptureFault, match="allocates"), Graph().capture():
        allocate(x)


def test_a_pool_keeps_what_is_allocated_and_a_replay_fills_it():
    x = torch.ones(2, 3)
    with Graph(has_pool=True).capture() as graph:
        y = (x + 1).T.contiguous()
    assert y.isnan().all()
    x[1] = 5
    graph.replay()
    assert y.tolist() == [[2, 6]] * 3


def test_graphs_do_not_nest():
    with Graph().capture() as graph:
        with pytest.raises(CaptureFault, match="inside a capture"):
            graph.replay()
        with pytest.raises(CaptureFault, match="inside another"), Graph().capture():
            pass
