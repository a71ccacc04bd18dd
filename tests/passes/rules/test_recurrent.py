"""Keras's cells are in tests/parsers/tensorflow. These are written as TensorFlow 1 wrote them."""

import numpy as np

from tests.passes.cases import declines, each, fires, misses

LSTM = """(float[5, BATCH, 3] x, float[BATCH, 2] h0, float[BATCH, 2] c0) => (c, y) { c, h, y = Loop(trips, "", c0, h0) <
    body = step (int64 t, bool go, float[] c1, float[] h1) => (bool on, float[] c2, float[] h2, float[] out) {
        on = Identity(go) row = Gather(x, t) both = Concat<axis = 1>(row, h1) z = Gemm(both, w, k)
        i, g, f, o = Split<axis = 1, num_outputs = 4>(z) raised = Add(f, one)
        si = Sigmoid(i) tg = Tanh(g) sf = Sigmoid(raised) so = Sigmoid(o) kept = Mul(c1, sf) added = Mul(si, tg)
        c2 = Add(kept, added) tc = Tanh(c2) h2 = Mul(tc, so) out = Identity(h2) }> }"""
STATIC = LSTM.replace("BATCH", "4")
WEIGHTS = {"w": (5, 8), "k": (8,), "one": np.float32(1), "trips": np.int64(5)}
CASES = [
    fires("fuse_recurrence", STATIC, "Unsqueeze Unsqueeze LSTM Squeeze Squeeze", weights=WEIGHTS),
    declines("fuse_recurrence", LSTM, "may be 0", weights=WEIGHTS),
    declines("fuse_recurrence", STATIC, "every row", weights=WEIGHTS | {"trips": np.int64(4)}),
    declines(
        "fuse_recurrence",
        STATIC.replace("Identity(h2)", "Identity(c2)"),
        "other than the hidden",
        weights=WEIGHTS,
    ),
    misses(
        "fuse_recurrence",
        STATIC.replace("Tanh(g)", "Relu(g)"),
        unless=("Relu", "Tanh"),
        weights=WEIGHTS,
    ),
    misses(
        "fuse_recurrence",
        STATIC.replace("Identity(go)", "Less(t, trips)"),
        unless=("Less(t, trips)", "Identity(go)"),
        weights=WEIGHTS,
    ),
]
STARTED = """(float[3, 2, 1] x, float[1, 2, 2] h) => (y, last) { s = Shape(h) start = ConstantOfShape<value = float[1] {0}>(s)
    y, last = LSTM<hidden_size = 2>(x, w, r, "", "", start, start) }"""
CELL = {"w": (1, 8, 1), "r": (1, 8, 2)}
CASES += [
    fires("zero_initial_state", STARTED, "LSTM", weights=CELL),
    fires("zero_initial_state", STARTED.replace("start, start", "h, start"), "LSTM", weights=CELL),
    misses(
        "zero_initial_state", STARTED.replace("{0}", "{0.5}"), unless=("0.5", "0"), weights=CELL
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
