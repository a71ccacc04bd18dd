from tests.passes.cases import declines, each, fires, misses


def listed(body, outputs="y", x="float[N, 6] x, float[N, 6] v"):
    return f"({x}) => ({outputs}) <int64 one = {{1}}, int64 last = {{-1}}, int64 four = {{4}}> {{ {body} }}"


PAIR, AT, CHOSEN = (
    "s = SequenceConstruct(x, v)",
    ("sequence_element",),
    "float[N, 6] x, float[N, 6] v, int64 i",
)
CASES = [
    fires(
        "split_to_tensors",
        listed("s = SplitToSequence<axis = 1>(x, four) y = SequenceAt(s, last)"),
        "Split",
        also=AT,
    ),
    fires(
        "split_to_tensors",
        listed("s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, four)"),
        "Gather",
        also=AT,
    ),
    declines(
        "split_to_tensors",
        listed("s = SplitToSequence(x, one) y = SequenceAt(s, last)"),
        "number of pieces",
    ),
    fires("sequence_element", listed(f"{PAIR} t = SequenceAt(s, last) y = Neg(t)"), "Neg"),
    declines("sequence_element", listed(f"{PAIR} y = SequenceAt(s, i)", x=CHOSEN), "position"),
    fires("sequence_length", listed(f"{PAIR} y = SequenceLength(s)"), ""),
    misses(
        "sequence_length",
        listed("s = SplitToSequence(x) y = SequenceLength(s)"),
        unless=("SplitToSequence(x)", "SequenceConstruct(x, v)"),
    ),
    fires(
        "sequence_insert",
        listed(f"{PAIR} n = Neg(x) y = SequenceInsert(s, n, last)"),
        "Neg SequenceConstruct",
    ),
    declines(
        "sequence_insert", listed(f"{PAIR} y = SequenceInsert(s, x, i)", x=CHOSEN), "position"
    ),
    fires("sequence_erase", listed(f"{PAIR} y = SequenceErase(s)"), "SequenceConstruct"),
    declines("sequence_erase", listed(f"{PAIR} y = SequenceErase(s, i)", x=CHOSEN), "position"),
    fires("concat_tensors", listed(f"{PAIR} y = ConcatFromSequence<axis = -1>(s)"), "Concat"),
    declines(
        "concat_tensors",
        listed(f"{PAIR} y = ConcatFromSequence<axis = 0, new_axis = 1>(s)"),
        "stacking",
    ),
]


@each(CASES)
def test_rule(case):
    case.verify()
