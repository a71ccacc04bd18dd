"""Writes small SavedModels and TensorFlow's results for them, as part of make_fixtures.py.

Run alone, it writes only these. Unlike a frozen graph, a SavedModel has tables, assets and
variables, leaves out attributes that have their default, and reads outputs by name.
"""

import contextlib
import io
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

ARCHIVE = Path(__file__).parents[2] / "fixtures" / "tensorflow" / "saved.zip"
RNG, raw, v1, lookup = np.random.default_rng(0), tf.raw_ops, tf.compat.v1, tf.lookup
CASES = {}


def F(*shape, dtype=np.float32):
    return np.asarray(RNG.integers(-40, 41, shape) / 16, dtype)


def N(*shape, low=0, high=6, dtype=np.int64):
    return np.asarray(RNG.integers(low, high, shape), dtype)


def S(*texts):
    return np.array(texts, str)


def case(*feeds, state=None):
    """A feed is an array or a tuple of them. The sizes in which the feeds differ are dynamic.

    `state()` makes the layers, variables or tables, which the function takes first.
    """

    def register(function):
        tuples = [feed if isinstance(feed, tuple) else (feed,) for feed in feeds]
        CASES[function.__name__.replace("_", "-")] = function, tuples, state
        return function

    return register


def text_file(name, text):
    """The path is relative, so that the model does not record this machine's folders."""
    Path(name).write_bytes(text.encode())
    return name


def table(keys, values, default):
    return lookup.StaticHashTable(lookup.KeyValueTensorInitializer(keys, values), default)


def built(*stack, shape):
    for layer in stack:
        layer.build(shape)
    return list(stack)


# State


@case(
    F(2, 5, 3),
    F(1, 2, 3),
    state=lambda: built(
        layers.LSTM(2, dropout=0.2, recurrent_dropout=0.3),
        layers.Bidirectional(layers.GRU(2, dropout=0.2, return_sequences=True)),
        layers.SimpleRNN(2, dropout=0.5, recurrent_dropout=0.5),
        shape=(None, None, 3),
    ),
)
def dropout(stack, x):
    return [layer(x) for layer in stack]


@case(F(2), F(3), state=lambda: [tf.Variable(0), tf.Variable(0.0), tf.Variable(3.0)])
def statistics(variables, x):
    """One variable is changed in a branch and one in a loop. Only the first output reads neither."""
    calls, total, scale = variables
    before = total + 0
    tf.cond(x[0] > 0, lambda: calls.assign_add(1), lambda: 0)
    tf.while_loop(lambda i: i < 2, lambda i: (total.assign_add(scale), [i + 1])[1], [0])
    return [x * scale, calls + 0, before]


# Tables

WORDS, IDS = ["oak", "elm", "fir", "yew", "érable"], [404, 17, 90210, 3, -(2**40)]
TEXTS = (
    S(["elm", "oak", "elm"], ["ash", "érable", ""]),
    S(["Oak", "[UNK]", "yew"]),
    S().reshape(0, 3),
)
NUMBERS = np.int64([[17, 0, 17], [5, -(2**40), -8]]), np.int64([[3, -1, 404]])
MODES = ("int", "one_hot", "multi_hot", "count")


def string_lookups():
    adapted = layers.StringLookup()
    adapted.adapt(WORDS + WORDS[:2])
    return [
        *(layers.StringLookup(vocabulary=WORDS, output_mode=mode) for mode in MODES),
        layers.StringLookup(vocabulary=WORDS, mask_token=""),
        layers.StringLookup(vocabulary=WORDS, output_mode="tf_idf", idf_weights=[1, 2, 3, 4, 0.5]),
        layers.StringLookup(vocabulary=text_file("trees.txt", "\n".join(WORDS)), mask_token=""),
        adapted,
        layers.StringLookup(vocabulary=WORDS, invert=True),
    ]


@case(*TEXTS, state=string_lookups)
def string_lookup(stack, x):
    return [*(layer(x) for layer in stack[:-1]), stack[-1](stack[0](x))]


@case(
    *NUMBERS,
    state=lambda: [
        *(layers.IntegerLookup(vocabulary=IDS, output_mode=mode) for mode in MODES),
        layers.IntegerLookup(vocabulary=IDS, num_oov_indices=3, mask_token=0),
        layers.IntegerLookup(vocabulary=IDS, invert=True),
        layers.IntegerLookup(vocabulary=text_file("ids.txt", "17\n-8\n")),
    ],
)
def integer_lookup(stack, x):
    return [layer(x) for layer in stack]


def from_file(*columns, **options):
    name = text_file("columns.txt", "oak,7,0.5\r\nelm,-2,1.5\r\nyew,9,2\r\n")
    return lookup.TextFileInitializer(name, *columns, delimiter=",", **options)


@case(
    (TEXTS[0], np.int32([3, 1, 9])),
    (TEXTS[1], np.int32([2])),
    state=lambda: [
        table(WORDS, F(5), -1.0),
        table(WORDS, F(5, dtype=np.float64), 0.1),
        table(WORDS, np.arange(5) % 2 > 0, True),
        table(WORDS, WORDS[::-1], "?"),
        table(WORDS, tf.range(5), -1),
        lookup.StaticHashTable(from_file(tf.string, 0, tf.float32, 2, vocab_size=2), 0.0),
        lookup.StaticHashTable(from_file(tf.string, 0, tf.int64, -1, value_index_offset=5), 0),
        lookup.StaticVocabularyTable(lookup.KeyValueTensorInitializer(WORDS, np.arange(5)), 1),
        table([1, 3, 3], [10, 30, 30], 0),
    ],
)
def tables(stack, x, n):
    computed = raw.LookupTableFindV2(
        table_handle=stack[4].resource_handle, keys=x, default_value=n[0]
    )
    in_loop = tf.map_fn(stack[-1].lookup, n)
    return [*(each.lookup(x) for each in stack[:-1]), computed, in_loop, stack[-1].size()]


# Strings

LINES = S("The  ÉLM, an Oak!", "", " a\tb\n", "a,,b,"), S("fir"), S(), S("", "")


def sparse_parts(*tensors):
    return [part for x in tensors for part in (x.indices, x.values, x.dense_shape)]


@case(*LINES)
def strings(x):
    grid = tf.stack([x, tf.reverse(x, [0])], 1)
    return [
        tf.strings.join([x, "-", x], "; "),
        x + "s",
        tf.pad(grid, [[1, 0], [0, 2]], constant_values="pad"),
        tf.equal(x, ""),
        tf.not_equal(x, grid[:, 1]),
        tf.where(tf.strings.regex_full_match(x, r".*\bO\w+!|f.*"), x, tf.zeros_like(x)),
        tf.strings.regex_replace(x, r",,", "<>"),
        tf.strings.regex_replace(x, r"[a-c\t!]", "b"),
        tf.strings.reduce_join(grid, 0, separator="|"),
        tf.strings.reduce_join(grid, [0, 1], keepdims=True),
        tf.strings.reduce_join(grid, separator="+"),
        tf.strings.reduce_join(grid, tf.constant([], tf.int32)),
        tf.strings.split(x).to_tensor("_"),
        tf.strings.split(x, ",").to_tensor("_"),
        tf.strings.split(x, ",", 1).to_tensor("_"),
        *sparse_parts(v1.string_split(x, ", "), v1.string_split(x, ",", skip_empty=False)),
    ]


@case((S("1.5", "-2e3"), N(2, low=-(2**62), high=2**62)), (S(" 7"), N(1)))
def numerals(x, n):
    written = tf.strings.as_string(n)
    return [
        tf.strings.to_number(x),
        written,
        tf.strings.to_number(written, tf.int64),
        tf.strings.as_string(n > 0),
    ]


@case(*LINES[:2])
def upper_case(x):
    return tf.strings.upper(x)


@case(
    *(x[:, None] for x in LINES[:2]),
    state=lambda: layers.TextVectorization(
        vocabulary=[*WORDS, "a", "ab"], output_sequence_length=5
    ),
)
def text_vectorization(layer, x):
    return layer(x)


# Counts and ragged values


@case(*(N(batch, 4, dtype=np.int32) for batch in (3, 1, 0)))
def category_encoding(x):
    stack = [layers.CategoryEncoding(6, mode) for mode in MODES[1:]]
    weighted = stack[-1](x, count_weights=tf.cast(x, tf.float32) / 4)
    return [*(layer(x) for layer in stack), stack[1](tf.reshape(x, [-1])), weighted]


ROWS = [(N(sum(n)), np.int64(n)) for n in ([3, 0, 2, 1, 0], [0, 4], [0])]


@case(*ROWS)
def counts(values, lengths):
    rows, none = tf.RaggedTensor.from_row_lengths(values, lengths), tf.zeros([0])
    size, weights, entries = tf.constant(4, tf.int64), tf.cast(values, tf.float32), rows.to_sparse()
    parts = {"indices": entries.indices, "values": values, "dense_shape": entries.dense_shape}
    dense = rows.to_tensor(shape=[None, 3])
    return [
        raw.DenseBincount(input=values, size=size, weights=weights),
        raw.DenseBincount(input=dense, size=size, weights=none, binary_output=True),
        raw.RaggedBincount(splits=rows.row_splits, values=values, size=size, weights=weights),
        raw.SparseBincount(**parts, size=size, weights=none),
        *raw.ListDiff(x=values, y=lengths),
        *sparse_parts(
            tf.sets.union(dense, dense[:, :2] + 1),
            tf.sets.intersection(dense, dense[:, :2] + 1),
            tf.sets.difference(dense, dense[:, :2] + 1, aminusb=False),
        ),
    ]


@case(*ROWS, (N(0), N(0)))
def ragged(values, lengths):
    rows = tf.RaggedTensor.from_row_lengths(values, lengths)
    count, real = rows.nrows(), tf.cast(values, tf.float32)
    pairs = rows.with_values(tf.stack([real, -real], 1))
    nested = rows.with_values(tf.ragged.range(values))
    by_ids = tf.RaggedTensor.from_value_rowids(values > 2, rows.value_rowids(), count + 1)
    picks = tf.range(count)[::-1]
    return [
        rows.to_tensor(-1),
        rows.to_tensor(shape=[3, 2]),
        rows.with_row_splits_dtype(tf.int32).to_tensor(shape=tf.stack([-1, tf.size(values)])),
        pairs.to_tensor([7.0, 8.0]),
        nested.to_tensor(9, shape=[None, 2, None]),
        by_ids.to_tensor(),
        tf.RaggedTensor.from_value_rowids(by_ids, tf.range(count + 1) // 2).to_tensor(True),
        tf.gather(nested, picks).to_tensor(),
        tf.gather(pairs, tf.stack([picks, picks // 2], 1)).to_tensor(),
        tf.ragged.range(real, 1.0, -0.75).to_tensor(),
        tf.ragged.range(7, values, -2).to_tensor(),
        *sparse_parts(nested.to_sparse(), pairs.to_sparse()),
    ]


@case(*ROWS[:2], state=lambda: tf.Variable(F(6, 2)))
def ragged_library(weights, values, lengths):
    rows = tf.RaggedTensor.from_row_lengths(values, lengths)
    return [
        tf.reduce_sum(tf.nn.embedding_lookup(weights, rows), 1),
        tf.reduce_max(rows, 1),
        tf.concat([rows, rows[:, -2:] * 2], 1).to_tensor(),
        tf.ragged.boolean_mask(rows, rows > 2).to_tensor(),
        tf.RaggedTensor.from_tensor(rows.to_tensor(-1), padding=-1).row_lengths(),
        (rows + lengths[:, None]).to_tensor(),
    ]


@case(*ROWS)
def ragged_map(values, lengths):
    real = tf.cast(values, tf.float32)
    rows = tf.RaggedTensor.from_row_lengths(tf.stack([real, -real], 1), lengths)
    uneven = tf.RaggedTensorSpec([None], tf.int64, 0)
    return [
        tf.map_fn(lambda row: tf.reduce_sum(row * row), rows, fn_output_signature=tf.float32),
        tf.map_fn(lambda row: tf.cumsum(row[1:]), rows).to_tensor(),
        tf.map_fn(tf.range, lengths, fn_output_signature=uneven).to_tensor(),
    ]


@case((F(6, 3, 3), np.int32([6, 0, 4])), (F(2, 1, 3), np.int32([2])))
def ctc(logits, lengths):
    (merged,), scores = tf.nn.ctc_greedy_decoder(logits, lengths)
    (plain,), _ = tf.nn.ctc_greedy_decoder(logits, lengths, False, blank_index=0)
    return [scores, *sparse_parts(merged, plain)]


# Signals and complex values


def parts(*values):
    return [tf.stack([tf.math.real(z), tf.math.imag(z)]) for z in values]


@case(F(2, 450), F(1, 400))
def speech(x):
    window = tf.signal.inverse_stft_window_fn(5)
    spectrum = tf.signal.stft(x, 400, 160, 400, pad_end=True)
    mel = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(6, 201, 16000)
    short = tf.signal.stft(x[:, : tf.shape(x)[1] // 10], 12, 5)
    rebuilt = tf.cast(tf.abs(short), tf.complex64) * tf.exp(tf.complex(0.0, tf.math.angle(short)))
    return [
        tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel)),
        tf.signal.inverse_stft(rebuilt, 12, 5, window_fn=window),
        tf.math.angle(tf.signal.stft(x, 16, 50)),
        tf.math.angle(short),
        tf.signal.inverse_mdct(tf.signal.mdct(x[:, :24], 8)),
    ]


@case(F(2, 3, 4), F(3, 2, 5))
def fourier(x):
    z, signal = tf.complex(x, x[::-1] * x), tf.signal
    return [
        *parts(*(f(z) for f in (signal.fft, signal.fft2d, signal.fft3d))),
        *parts(*(f(z) for f in (signal.ifft, signal.ifft2d, signal.ifft3d))),
        *parts(signal.rfft(x), signal.rfft2d(x, [2, 7]), signal.rfft3d(x), signal.fftshift(z)),
        *(signal.irfft(z, [length]) for length in (1, 4, 5, 13)),
        signal.irfft2d(z),
        signal.irfft3d(z, [2, 3, 5]),
    ]


@case(F(2, 6, dtype=np.float64), F(1, 6, dtype=np.float64))
def cosine_transforms(x):
    forward = [tf.signal.dct(x, kind) for kind in (1, 2, 3, 4)]
    return [*forward, tf.signal.idct(x, 2, norm="ortho"), tf.signal.irfft(tf.signal.rfft(x))]


@case(
    (F(3, 3), F(3, 3)),
    (np.float32([[0, -1, 0]]), np.float32([[0, 0, 2]])),
    state=lambda: tf.Variable(np.complex64(F(3, 3) + 1j * F(3, 3))),
)
def complex_arithmetic(weights, x, y):
    z, w = tf.complex(x, y), tf.complex(y, 2.0) * tf.constant([1 - 2j, 3j, 0.5], tf.complex64)
    return [
        *parts(z + w, z - 1j, -z * w, z / w, tf.math.divide_no_nan(w, z), tf.math.conj(z)),
        *parts(tf.math.reciprocal(w), tf.square(z), tf.sqrt(z), tf.math.log(w), z**1.5, tf.sign(z)),
        *parts(z @ weights, tf.matmul(z[None], w[None], adjoint_b=True), tf.linalg.adjoint(z)),
        *parts(tf.einsum("ij,kj->ki", z, w), tf.add_n([z, w, z]), tf.reduce_mean(z, 0)),
        *parts(tf.cast(z, tf.complex128), tf.ones_like(z), tf.where(x > 0, z, tf.zeros_like(z))),
        *parts(tf.pad(z, [[0, 1], [2, 0]], constant_values=1j), tf.concat([z, w], 0)[::-1, 1]),
        *parts(*tf.unstack(z, axis=1), tf.gather(z, [2, 0], axis=1), tf.fill([2], w[0, 0])),
        *parts(tf.constant(2 + 1j, shape=[2, 2]), tf.cumsum(z), tf.nn.bias_add(z, weights[0])),
        tf.abs(z),
        tf.not_equal(z, 0),
        tf.cast(z, tf.float32),
        tf.size(z),
    ]


@case((F(2, 4), np.int32(2)), (F(1, 4), np.int32(0)))
def complex_control_flow(x, n):
    z = tf.complex(x, x * x)
    chosen = tf.cond(n > 0, lambda: z * z, lambda: tf.concat([z, -z], 0))
    _, turned = tf.while_loop(lambda i, _: i < n, lambda i, w: (i + 1, w * z + 1j), (0, z))
    return parts(chosen, turned)


# Images

PIXELS = np.abs(F(2, 4, 5, 3)) / 2.5
PIXELS[0, 0] = [[0, 0, 0], [1, 1, 1], [1, 1, 0], [0, 0.5, 0.5], [1, 0, 1]]


@case(PIXELS, F(1, 2, 3, 3))
def colours(x):
    return [
        tf.image.rgb_to_hsv(x),
        tf.image.hsv_to_rgb(x),
        *(tf.image.adjust_hue(x, delta) for delta in (0.3, -0.9)),
        *(tf.image.adjust_saturation(x, scale) for scale in (0.4, 3)),
        tf.image.adjust_contrast(x[0], 1.5),
    ]


KERNELS = ("gaussian", "keyscubic", "lanczos1", "lanczos5", "mitchellcubic", "triangle")


@case((F(1, 7, 6, 2), np.int32([3, 10])), (F(2, 3, 4, 2), np.int32([1, 3])))
def resampling(x, size):
    moved = {"images": x, "size": size, "scale": [0.6, 1.7], "translation": [-0.4, 2.0]}
    return [
        tf.image.resize(x, size, "area"),
        raw.ResizeArea(images=tf.cast(x, tf.int32), size=[5, 2], align_corners=True),
        tf.image.resize(x, [4, 4], "lanczos3"),
        *(raw.ScaleAndTranslate(**moved, kernel_type=kernel) for kernel in KERNELS),
    ]


@case(np.round(F(2, 5, 6, 3)), F(1, 4, 3, 3))
def argmax_pools(x):
    pool = tf.nn.max_pool_with_argmax
    features = tf.nn.conv2d(x, F(1, 1, 3, 2), 1, "SAME")
    return [
        *pool(x, 2, 2, "VALID"),
        *pool(features, 3, [2, 1], "SAME", include_batch_in_index=True),
        *pool(tf.cast(x * 9, tf.int32), [2, 3], 2, "SAME"),
    ]


# Numbers


@case(F(2, 3, 4), F(1, 0, 2), np.float32([[[0, 1e30, 1e30, 2]]]))
def running_products(x):
    return [
        tf.math.cumprod(x, -1),
        tf.math.cumprod(x, 1, exclusive=True, reverse=True),
        tf.math.cumprod(tf.cast(tf.minimum(x, 3) * 999, tf.int32), 2, reverse=True),
        tf.math.cumulative_logsumexp(x, 1),
        tf.math.cumulative_logsumexp(x, 2, exclusive=True),
    ]


@case(F(2, 3, 3), np.float32([[[0, 2], [1, 0]]]))
def linear_algebra(x):
    triples = tf.tile(x, [1, 1, 2])[..., :3]
    return [
        tf.linalg.det(x),
        tf.linalg.inv(x),
        tf.linalg.inv(tf.cast(x[0], tf.float64), adjoint=True),
        tf.linalg.solve(x, x[..., :1] + 1),
        tf.linalg.cross(triples, triples * triples),
        raw.ApproximateEqual(x=x, y=tf.round(x), tolerance=0.2),
    ]


@case(F(2, 3, 4))
def diagonals(x):
    linalg, results = tf.linalg, [tf.linalg.tensor_diag_part(tf.linalg.tensor_diag(x[0]))]
    for k, align in ((1, "RIGHT_LEFT"), ((-2, 1), "RIGHT_LEFT"), ((-2, -1), "LEFT_RIGHT")):
        packed = linalg.diag_part(x, k=k, padding_value=9, align=align)
        results += [packed, linalg.set_diag(x, -packed, k=k, align=align)]
        results += [linalg.diag(packed, k=k, num_cols=n, align=align) for n in (-1, 7)]
    return [*results, raw.MatrixDiagPartV2(input=x, k=[-1, 2], padding_value=1.0)]


@case(F(2, 4), F(1, 5))
def slice_updates(x):
    where = {"begin": [0, 1], "end": [0, 0], "strides": [1, 2], "end_mask": 3}
    return [raw.TensorStridedSliceUpdate(input=x, value=v, **where) for v in (-x[:, 1::2], 7.0)]


@case(*(N(*shape, low=-(2**30), high=2**30, dtype=np.int32) | 1 for shape in ((2, 200), (3, 0))))
def integer_products(x):
    wide = tf.cast(x, tf.int64)
    return [
        tf.reduce_prod(x, 1),
        tf.reduce_prod(wide),
        tf.reduce_prod(tf.cast(x, tf.int8), 0, True),
    ]


@case((F(2, 3), F(2, 2)), (F(1, 3), F(1, 2)))
def block_cells(x, h):
    peepholes = {name: F(2) for name in ("wci", "wcf", "wco")}
    lstm = {"x": x, "cs_prev": h * 2, "h_prev": h, "w": F(5, 8), "b": F(8), **peepholes}
    return [
        *raw.LSTMBlockCell(**lstm),
        *raw.LSTMBlockCell(**lstm, forget_bias=0.5, cell_clip=-1, use_peephole=True),
        *raw.GRUBlockCell(x=x, h_prev=h, w_ru=F(5, 4), w_c=F(5, 2), b_ru=F(4), b_c=F(2)),
    ]


@case(F(4, 3) + np.float32(0.013), np.zeros((1, 3), np.float32))
def quantization(x):
    given = {"input": x, "input_min": -1.0, "input_max": 2.0}
    return [
        raw.QuantizeAndDequantizeV2(**given),
        raw.QuantizeAndDequantizeV3(**given, num_bits=4, narrow_range=True),
        tf.quantization.quantize_and_dequantize_v2(x, 0, 2, False, 3, True, "HALF_UP"),
        raw.QuantizeAndDequantizeV3(
            input=x, input_min=[-1, -2, -0.5], input_max=[2, 1, 0.5], num_bits=8, axis=1
        ),
        raw.QuantizeAndDequantizeV2(
            input=x, input_min=[0.0] * 3, input_max=[0.0] * 3, num_bits=5, axis=1
        ),
    ]


@case(N(4), N(1))
def draws(x):
    """These results are the same whatever is drawn."""
    numbers = tf.random.uniform([500], -2, 3, tf.int32)
    return [
        tf.sort(tf.random.shuffle(x)),
        tf.sort(tf.unique(numbers)[0]),
        tf.random.categorical(tf.one_hot(x, 6, 0.0, -1e9), 2, tf.int32),
    ]


@case(F(3, 2), F(1, 2))
def resized_lists(x):
    types = {"element_dtype": tf.float32, "element_shape": [2]}
    items = raw.TensorListFromTensor(tensor=x, element_shape=[2])
    return raw.TensorListStack(
        input_handle=raw.TensorListResize(input_handle=items, size=2), **types
    )


def save(function, feeds, state, folder):
    keras.utils.set_random_seed(0)
    specs = [
        tf.TensorSpec(
            [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in xs))],
            tf.string if xs[0].dtype.kind == "U" else xs[0].dtype,
            f"x{n}",
        )
        for n, xs in enumerate(zip(*feeds))
    ]
    made = [state()] if state else []

    def named(*xs):
        return {f"y{n:02}": y for n, y in enumerate(tf.nest.flatten(function(*made, *xs)))}

    archive = keras.export.ExportArchive()
    module = tf.Module()
    for each in tf.nest.flatten(made):
        if isinstance(each, keras.Layer):
            each.built = True  # A lookup layer has no weights, but must count as built.
            archive.track(each)
        else:
            setattr(module, f"part{len(vars(module))}", each)
    archive.track(module)
    archive.add_endpoint("serve", tf.function(named, autograph=False), specs)
    archive.write_out(folder, verbose=False)


def save_version_1(folder):
    """Its tables are filled by other operators, and its asset is listed in a collection."""
    with tf.Graph().as_default(), v1.Session() as runner:
        x, keys = v1.placeholder(tf.string, [None, 3]), tf.constant(WORDS)
        places = tf.cast(tf.range(tf.size(keys)), tf.int64)
        path = tf.constant(text_file("words.txt", "yew\nelm\n"))
        v1.add_to_collection(v1.GraphKeys.ASSET_FILEPATHS, path)
        types, lines = (
            {"key_dtype": tf.string, "value_dtype": tf.int64},
            {"key_index": -2, "value_index": -1},
        )
        old, new = ([make(**types) for _ in range(3)] for make in (raw.HashTable, raw.HashTableV2))
        fill = tf.group(
            raw.InitializeTable(table_handle=old[0], keys=keys, values=places),
            raw.InitializeTableV2(table_handle=new[0], keys=keys, values=places * 2),
            raw.InitializeTableFromTextFile(table_handle=old[1], filename=path, **lines),
            raw.InitializeTableFromTextFileV2(table_handle=new[1], filename=path, **lines),
            raw.LookupTableImport(table_handle=old[2], keys=keys, values=-places),
        )
        asked = {"keys": x, "default_value": tf.constant(-1, tf.int64)}
        results = [
            *(raw.LookupTableFind(table_handle=handle, **asked) for handle in old),
            *(raw.LookupTableFindV2(table_handle=handle, **asked) for handle in new[:2]),
            raw.LookupTableSize(table_handle=old[1]),
        ]
        outputs = {f"y{n:02}": y for n, y in enumerate(results)}
        v1.saved_model.simple_save(runner, folder, {"x0": x}, outputs, fill)
        runner.run(fill)
        return [runner.run(outputs, {x: feed}) for feed in TEXTS]


def results_of(folder, feeds):
    loaded = tf.saved_model.load(folder)
    run = loaded.signatures["serving_default"]
    constants = (
        [tf.constant(x, tf.string if x.dtype.kind == "U" else None) for x in xs] for xs in feeds
    )
    return [run(**{f"x{n}": x for n, x in enumerate(xs)}) for xs in constants]


def store(archive, name, feeds, results):
    """An array's key is the number of its run and its name, as in 0/x0 and 0/y00."""
    arrays = {}
    for run, (feed, outputs) in enumerate(zip(feeds, results)):
        for key, value in ({f"x{n}": x for n, x in enumerate(feed)} | outputs).items():
            array = np.asarray(value)
            if array.dtype.kind in "OS":
                array = S(*(text.decode() for text in array.flat)).reshape(array.shape)
            arrays[f"{run}/{key}"] = array
    np.savez(packed := io.BytesIO(), **arrays)
    files = {x.as_posix(): x.read_bytes() for x in sorted(Path(name).rglob("*")) if x.is_file()}
    files.pop(f"{name}/fingerprint.pb", None)
    for path, content in (files | {f"{name}.npz": packed.getvalue()}).items():
        archive.writestr(zipfile.ZipInfo(path), content, zipfile.ZIP_DEFLATED)


def write_archive():
    with (
        zipfile.ZipFile(ARCHIVE, "w") as archive,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        for name, (function, feeds, state) in CASES.items():
            save(function, feeds, state, name)
            store(archive, name, feeds, results_of(name, feeds))
        store(archive, "tables-v1", [(x,) for x in TEXTS], save_version_1("tables-v1"))


if __name__ == "__main__":
    write_archive()
