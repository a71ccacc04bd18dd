from tests.passes.cases import declines, each, fires, misses


def reduced(first, second, outputs="y"):
    return f"""(float[N, 3, 4] x) => ({outputs}) <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[3] kept = {{0, 1, 4}}>
        {{ t = {first} y = {second} }}"""


SUM = "ReduceSum<keepdims = 0>(x, one)"
CASES = [
    fires("reshape_into_reduction", reduced(SUM, "Unsqueeze(t, one)"), "ReduceSum"),
    fires("reshape_into_reduction", reduced(SUM, "Reshape(t, kept)"), "ReduceSum"),
    fires("reshape_into_reduction", reduced("ArgMax<axis = 1>(x)", "Squeeze(t, one)"), "ArgMax"),
    declines("reshape_into_reduction", reduced(SUM, "Unsqueeze(t, two)"), "not the reduced"),
    misses(
        "reshape_into_reduction", reduced(SUM, "Unsqueeze(t, one)", "y, t"), unless=("y, t", "y")
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
