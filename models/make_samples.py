"""Writes the sample models and a feed for each: python models/make_samples.py

They are spelled the way exporters spell them, with shape arithmetic, casts and written-out norms.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

FOLDER = Path(__file__).parent
WIDTH, HEADS, VOCABULARY = 64, 2, 100

LAYER_NORM = """
  {y}_mean = ReduceMean<axes = [-1]>({x})
  {y}_centered = Sub({x}, {y}_mean)
  {y}_squared = Pow({y}_centered, two)
  {y}_variance = ReduceMean<axes = [-1]>({y}_squared)
  {y}_guarded = Add({y}_variance, epsilon)
  {y}_deviation = Sqrt({y}_guarded)
  {y}_normal = Div({y}_centered, {y}_deviation)
  {y}_scaled = Mul({y}_normal, {y}_gain)
  {y} = Add({y}_scaled, {y}_shift)"""

LINEAR = """
  {y}_product = MatMul({x}, {y}_weight)
  {y} = Add({y}_bias, {y}_product)"""

RESHAPE = """
  {y}_shape = Shape({x})
  {y}_batch = Gather({y}_shape, first)
  {y}_length = Gather({y}_shape, second)
  {y}_batches = Unsqueeze({y}_batch, front)
  {y}_lengths = Unsqueeze({y}_length, front)
  {y}_target = Concat<axis = 0>({y}_batches, {y}_lengths, {tail})
  {y} = Reshape({x}, {y}_target)"""


def encoder():
    """One transformer layer over token embeddings."""
    heads = "".join(
        LINEAR.format(x="embedded", y=name)
        + RESHAPE.format(x=name, y=f"{name}_split", tail="head_sizes")
        + f"\n  {name}_heads = Transpose<perm = {perm}>({name}_split)"
        for name, perm in (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3]))
    )
    text = f"""<ir_version: 8, opset_import: ["": 14]>
encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask)
  => (float[batch, length, {WIDTH}] hidden)
<float one = {{1}}, float two = {{2}}, float half = {{0.5}}, float root_two = {{1.4142135}},
 float epsilon = {{1e-5}}, float lowest = {{-10000}},
 float root_size = {{{(WIDTH // HEADS) ** 0.5}}},
 int64 first = {{0}}, int64 second = {{1}}, int64[1] front = {{0}}, int64[2] middle = {{1, 2}},
 int64[2] head_sizes = {{{HEADS}, {WIDTH // HEADS}}}, int64[1] width = {{{WIDTH}}}>
{{
  tokens = Gather(table, input_ids) {LAYER_NORM.format(x="tokens", y="embedded")} {heads}
  wide_mask = Unsqueeze(attention_mask, middle)
  float_mask = Cast<to = 1>(wide_mask)
  padding = Sub(one, float_mask)
  penalty = Mul(padding, lowest)
  products = MatMul(query_heads, key_heads)
  scaled = Div(products, root_size)
  scores = Add(scaled, penalty)
  weights = Softmax<axis = -1>(scores)
  same_weights = Cast<to = 1>(weights)
  mixed = MatMul(same_weights, value_heads)
  by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
  {RESHAPE.format(x="by_token", y="context", tail="width")} {LINEAR.format(x="context", y="out")}
  kept = Dropout(out)
  attended = Add(kept, embedded) {LAYER_NORM.format(x="attended", y="normal")}
  {LINEAR.format(x="normal", y="up")}
  shrunk = Div(up, root_two)
  bent = Erf(shrunk)
  gate = Add(bent, one)
  gated = Mul(up, gate)
  active = Mul(gated, half) {LINEAR.format(x="active", y="down")}
  summed = Add(down, normal) {LAYER_NORM.format(x="summed", y="hidden")}
}}"""
    shapes = {"table": (VOCABULARY, WIDTH)}
    sizes = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    for name, size in (sizes | {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}).items():
        shapes |= {f"{name}_weight": size, f"{name}_bias": size[1:]}
    for name in ("embedded", "normal", "hidden"):
        shapes |= {f"{name}_gain": (WIDTH,), f"{name}_shift": (WIDTH,)}
    ids = np.arange(18, dtype=np.int64).reshape(2, 9) * 5
    return text, shapes, {"input_ids": ids, "attention_mask": (ids < 70).astype(np.int64)}


def convnet():
    """A padded convolution with batch normalization, and a classifier."""
    text = """<ir_version: 8, opset_import: ["": 17]>
convnet (float[batch, 3, height, width] image) => (float[batch, 10] classes)
<int64[8] margins = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] same = {1, 1, 1, 1}, float six = {6},
 int64[1] front = {0}, int64 first = {0}, int64[1] channels = {16}>
{
  resized = Resize<mode = "linear">(image, "", same)
  padded = Pad(resized, margins)
  filtered = Conv<strides = [2, 2]>(padded, filters)
  variance = Abs(spread)
  normal = BatchNormalization(filtered, gain, shift, mean, variance)
  positive = Relu(normal)
  capped = Clip(positive, "", six)
  pooled = GlobalAveragePool(capped)
  shape = Shape(pooled)
  count = Gather(shape, first)
  counts = Unsqueeze(count, front)
  target = Concat<axis = 0>(counts, channels)
  features = Reshape(pooled, target)
  columns = Transpose(dense)
  product = MatMul(features, columns)
  logits = Add(product, bias)
  classes = Softmax(logits)
}"""
    shapes = {"filters": (16, 3, 3, 3), "dense": (10, 16), "bias": (10,)}
    shapes |= dict.fromkeys(("gain", "shift", "mean", "spread"), (16,))
    image = np.linspace(-1, 1, 2 * 3 * 16 * 12, dtype=np.float32).reshape(2, 3, 16, 12)
    return text, shapes, {"image": image}


def build(sample):
    text, shapes, feed = sample()
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        model.graph.initializer.append(
            numpy_helper.from_array(weight + name.endswith("gain"), name)
        )
    onnx.checker.check_model(model, full_check=True)
    return model, feed


SAMPLES = (encoder, convnet)

if __name__ == "__main__":
    for sample in SAMPLES:
        model, feed = build(sample)
        onnx.save(model, FOLDER / f"{sample.__name__}.onnx")
        np.savez(FOLDER / f"{sample.__name__}.npz", **feed)
