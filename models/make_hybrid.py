"""Writes a tiny random Qwen3.5 as ONNX: python models/make_hybrid.py

It needs transformers. hybrid.npz gets a prompt, and transformers' logits and greedy tokens for it.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import numpy_helper

FOLDER = Path(__file__).parent
LAYERS = ["linear_attention", "linear_attention", "full_attention"]
VOCABULARY, WIDTH, SIZE, TAPS, LONGEST = 96, 32, 16, 4, 256
KEY_HEADS, VALUE_HEADS, QUERY_HEADS = 1, 2, 2
KEYS, VALUES = KEY_HEADS * SIZE, VALUE_HEADS * SIZE
CHANNELS = 2 * KEYS + VALUES

UNIT = """
  {x}_heads = Reshape({x}, by_heads)
  {x}_squares = Mul({x}_heads, {x}_heads)
  {x}_sum = ReduceSum({x}_squares, last)
  {x}_safe = Add({x}_sum, epsilon)
  {x}_length = Sqrt({x}_safe)
  {x}_scaled = Div({x}_heads, {x}_length)
  {x}_lifted = Unsqueeze({x}_scaled, copies_axis)
  {x}_copies = Expand({x}_lifted, copies)
  {x}_unit = Reshape({x}_copies, flat)"""

SILU = "\n  {x}_sigmoid = Sigmoid({x})\n  {x}_silu = Mul({x}, {x}_sigmoid)"
NORM = "RMSNormalization<epsilon = 1e-6>"

# In a layer's text, $ stands for its prefix.
LINEAR = f"""
  $mixed = MatMul($normal, $in_proj_qkv)
  $channels = Transpose<perm = [0, 2, 1]>($mixed)
  $smooth, present_$conv = CausalConvWithState<activation = "silu">(
    $channels, $conv1d, "", past_$conv)
  $tokens = Transpose<perm = [0, 2, 1]>($smooth)
  $q, $k, $v = Split<axis = 2>($tokens, qkv_sizes) {UNIT.format(x="$q")} {UNIT.format(x="$k")}
  $a = MatMul($normal, $in_proj_a)
  $b = MatMul($normal, $in_proj_b)
  $shifted = Add($a, $dt_bias)
  $step = Softplus($shifted)
  $decay = Mul($step, $A_log)
  $beta = Sigmoid($b)
  $core, present_$recurrent = LinearAttention<
    q_num_heads = {VALUE_HEADS}, kv_num_heads = {VALUE_HEADS}>(
    $q_unit, $k_unit, $v, past_$recurrent, $decay, $beta)
  $heads = Reshape($core, by_heads)
  $even = {NORM}($heads, $norm)
  $joined = Reshape($even, flat)
  $z = MatMul($normal, $in_proj_z) {SILU.format(x="$z")}
  $gated = Mul($joined, $z_silu)
  $mixing = MatMul($gated, $out_proj)"""

ROTARY = f"""
  {{x}}_even = {NORM}({{x}}_heads, {{x}}_norm)
  {{x}}_across = Transpose<perm = [0, 2, 1, 3]>({{x}}_even)
  {{x}}_turned = RotaryEmbedding<rotary_embedding_dim = {SIZE // 2}>(
    {{x}}_across, cosines, sines, position_ids)"""

FULL = f"""
  $both = MatMul($normal, $q_proj)
  $pairs = Reshape($both, by_pairs)
  $q_heads, $gate_heads = Split<axis = 3, num_outputs = 2>($pairs) {ROTARY.format(x="$q")}
  $k = MatMul($normal, $k_proj)
  $k_heads = Reshape($k, by_heads) {ROTARY.format(x="$k")}
  $v = MatMul($normal, $v_proj)
  $v_heads = Reshape($v, by_heads)
  $v_across = Transpose<perm = [0, 2, 1, 3]>($v_heads)
  $core, present_$key, present_$value = Attention<is_causal = 1>(
    $q_turned, $k_turned, $v_across, "", past_$key, past_$value)
  $tokens = Transpose<perm = [0, 2, 1, 3]>($core)
  $gate = Sigmoid($gate_heads)
  $gated = Mul($tokens, $gate)
  $joined = Reshape($gated, flat)
  $mixing = MatMul($joined, $o_proj)"""

LAYER = f"""
  $normal = {NORM}({{x}}, $input_layernorm) {{mixer}}
  $middle = Add({{x}}, $mixing)
  $again = {NORM}($middle, $post_attention_layernorm)
  $opening = MatMul($again, $gate_proj) {SILU.format(x="$opening")}
  $up = MatMul($again, $up_proj)
  $product = Mul($opening_silu, $up)
  $down = MatMul($product, $down_proj)
  {{y}} = Add($middle, $down)"""

STATES = {
    "linear_attention": {"conv": (CHANNELS, TAPS - 1), "recurrent": (VALUE_HEADS, SIZE, SIZE)},
    "full_attention": dict.fromkeys(("key", "value"), (KEY_HEADS, "{}", SIZE)),
}


def random_model():
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=len(LAYERS),
        layer_types=LAYERS,
        num_attention_heads=QUERY_HEADS,
        num_key_value_heads=KEY_HEADS,
        head_dim=SIZE,
        linear_conv_kernel_dim=TAPS,
        linear_key_head_dim=SIZE,
        linear_value_head_dim=SIZE,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=VALUE_HEADS,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    )
    model = transformers.Qwen3_5ForCausalLM(config).eval()
    for name, parameter in model.named_parameters():  # Slow decay makes the state matter.
        parameter.normal_(
            -2 if "A_log" in name else 1 if name.endswith("attn.norm.weight") else 0, 0.3
        )
    return model


def weights_of(model):
    angles = np.arange(LONGEST)[:, None] * model.model.rotary_emb.inv_freq.numpy()
    weights = {"cosines": np.cos(angles), "sines": np.sin(angles)}
    for path, tensor in model.state_dict().items():
        *scope, name = path.removesuffix(".weight").split(".")
        value = tensor.numpy()
        if name.endswith("norm") and "linear_attn" not in scope:
            value = value + 1
        elif name == "A_log":
            value = -np.exp(value)
        elif value.ndim == 2 and name != "embed_tokens":
            value = value.T
        weights[f"layer{scope[2]}_{name}" if "layers" in scope else name] = value
    return [numpy_helper.from_array(x.astype(np.float32), name) for name, x in weights.items()]


def to_onnx(model):
    def ports(tense, length):
        return "".join(
            f", float[batch, {', '.join(map(str, shape)).format(length)}] {tense}_layer{n}_{name}"
            for n, kind in enumerate(LAYERS)
            for name, shape in STATES[kind].items()
        )

    layers = "".join(
        LAYER.format(x=f"x{n}", y=f"x{n + 1}", mixer=FULL if kind == "full_attention" else LINEAR)
        .replace("$", f"layer{n}_")
        for n, kind in enumerate(LAYERS)
    )  # fmt: skip
    proto = onnx.parser.parse_model(f"""<ir_version: 13, opset_import: ["": 27]>
hybrid (int64[batch, length] input_ids, int64[batch, length] position_ids {ports("past", "past")})
  => (float[batch, length, {VOCABULARY}] logits {ports("present", "total")})
<float epsilon = {{1e-6}}, int64[1] last = {{-1}}, int64[3] flat = {{0, 0, -1}},
 int64[4] by_heads = {{0, 0, -1, {SIZE}}}, int64[4] by_pairs = {{0, 0, -1, {2 * SIZE}}},
 int64[1] copies_axis = {{3}}, int64[2] copies = {{{VALUE_HEADS // KEY_HEADS}, 1}},
 int64[3] qkv_sizes = {{{KEYS}, {KEYS}, {VALUES}}}>
{{
  x0 = Gather(embed_tokens, input_ids) {layers}
  final = {NORM}(x{len(LAYERS)}, norm)
  logits = MatMul(final, lm_head)
}}""")
    proto.graph.initializer.extend(weights_of(model))
    onnx.checker.check_model(proto, full_check=True)
    return proto


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    hybrid = random_model()
    onnx.save(to_onnx(hybrid), FOLDER / "hybrid.onnx")
    prompt = torch.randint(VOCABULARY, (1, 45))
    tokens = hybrid.generate(prompt, max_new_tokens=32, do_sample=False)[:, prompt.shape[1] :]
    np.savez(FOLDER / "hybrid.npz", prompt=prompt, logits=hybrid(prompt).logits, tokens=tokens)
