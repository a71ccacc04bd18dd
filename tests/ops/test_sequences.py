from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from graphopt import GraphoptError, ops
from graphopt.runtime.launchers.choice import choose_launcher

STARTS, SLOTS = (
    torch.tensor([0, 1, 1, 71, 73, 80], dtype=torch.int32),
    torch.tensor([3, 0, 5, -1, 1]),
)


def convolved(x, weight, bias, state):
    joined = torch.cat([state, x.T], 1)
    state.copy_(joined[:, -3:])
    return functional.silu(
        (functional.pad(joined, (0, 1)).unfold(1, 4, 1)[:, :-1] * weight[:, None]).sum(2).T + bias
    )


def recurred(q, k, v, g, beta, a_log, dt_bias, state):
    q, k = (
        (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(2, 1)
        for x in (q, k)
    )
    out = torch.empty_like(v)
    for t in range(len(q)):
        state *= (-a_log.exp() * functional.softplus(g[t] + dt_bias)).exp()[:, None, None]
        state += (
            k[t, :, :, None]
            * (beta[t].sigmoid()[:, None] * (v[t] - (k[t, :, :, None] * state).sum(1)))[:, None]
        )
        out[t] = (q[t, :, :, None] * state).sum(1) / 8**0.5
    return out


def layers():
    """For each: the function, its reference, its tokens, its parameters and a pool of states."""
    torch.manual_seed(0)
    weight, bias, a_log, dt_bias = (
        torch.randn(70, 4),
        torch.randn(70),
        torch.randn(4) - 2,
        torch.randn(4),
    )
    tokens = [torch.randn(80, *shape) for shape in ((2, 8), (2, 8), (4, 20), (4,), (4,))]
    return {
        "conv": (
            lambda x, **rest: ops.causal_conv1d(*x, weight, bias, silu=True, **rest),
            lambda x, state: convolved(*x, weight, bias, state),
            [torch.randn(80, 70)],
            torch.randn(6, 70, 3),
        ),
        "delta": (
            lambda x, **rest: ops.gated_delta_rule(
                *x, normalize=True, a_log=a_log, dt_bias=dt_bias, **rest
            ),
            lambda x, state: recurred(*x, a_log, dt_bias, state),
            tokens,
            torch.randn(6, 4, 8, 20),
        ),
    }


@pytest.mark.parametrize("name", ["conv", "delta"])
def test_packed_sequences_update_their_slots_in_place(name, monkeypatch):
    function, reference, tokens, pool = layers()[name]
    wanted_pool = pool.clone()
    wanted = [
        reference([x[a:b] for x in tokens], wanted_pool[slot] if slot >= 0 else pool[0] * 0)
        for (a, b), slot in zip(pairwise(STARTS), SLOTS)
    ]
    pool = pool.to(choose_launcher().device)
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    torch.testing.assert_close(
        function(tokens, state=pool, starts=STARTS, slots=SLOTS), torch.cat(wanted)
    )
    torch.testing.assert_close(pool.cpu(), wanted_pool)


@pytest.mark.parametrize("name", ["conv", "delta"])
def test_any_split_into_prefills_and_steps_gives_the_same(name):
    function, _, tokens, pool = layers()[name]
    tokens = [x.unflatten(0, (2, 40)) for x in tokens]
    whole, split = 0 * pool[:2], (0 * pool)[::3]
    pieces = [
        function([x[:, a:b] for x in tokens], state=split)
        for a, b in pairwise([0, 1, 3, 3, 36, 37, 38, 39, 40])
    ]
    torch.testing.assert_close(torch.cat(pieces, 1), function(tokens, state=whole))
    torch.testing.assert_close(split, whole)
    torch.testing.assert_close(torch.cat(pieces, 1), function(tokens))


@pytest.mark.parametrize("name", ["conv", "delta"])
@pytest.mark.parametrize("padding", [-1, -3, 6])
def test_a_padding_slot_touches_no_state_while_another_sequence_writes_it(name, padding):
    """The emulator takes even a read whose value is discarded for a race."""
    function, _, tokens, pool = layers()[name]
    tokens, wanted_pool = [x[:20].unflatten(0, (4, 5)) for x in tokens], pool.clone()
    states = torch.stack([0 * pool[0], pool[5], pool[0], pool[3]])
    wanted = function(tokens, state=states)
    wanted_pool[[5, 0, 3]] = states[1:]
    got = function(tokens, state=pool, slots=torch.tensor([padding, 5, 0, 3]))
    torch.testing.assert_close((got, pool), (wanted, wanted_pool))


def test_a_wrong_argument_is_named():
    with pytest.raises(
        GraphoptError, match=r"state has shape \[1, 4, 3\], but must have \[1, 4, 2\]"
    ):
        ops.causal_conv1d(torch.ones(1, 2, 4), torch.ones(4, 3), state=torch.ones(1, 4, 3))
    with pytest.raises(GraphoptError, match="state has type float16"):
        ops.gated_delta_rule(
            *[torch.ones(1, 1, 1, 2)] * 3, *[torch.ones(1, 1, 1)] * 2, torch.ones(1, 1, 2, 2).half()
        )
