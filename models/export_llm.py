"""Exports a language model with its KV cache: python models/export_llm.py NAME FOLDER

NAME is a model of transformers', on the hub or in a folder. It needs transformers and onnxscript.
"""

import argparse
from pathlib import Path

import torch
import transformers


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
            cache.update(key, value, layer)
        logits = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
        ).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@torch.no_grad()
def export(name, folder):
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **settings).eval()
    ids = torch.ones(2, 3, dtype=torch.int64)  # An exporter takes a size of 0 or 1 as fixed.
    layers = model(ids.repeat(1, 2), use_cache=True).past_key_values.layers
    past = [x.contiguous() for layer in layers for x in (layer.keys, layer.values)]
    names = [f"{layer}.{part}" for layer in range(len(layers)) for part in ("key", "value")]
    new = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        WithCache(model).eval(),
        (ids, ids.repeat(1, 3), ids.cumsum(1) + 5, past),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{name}" for name in names],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(past)),
        opset_version=18,
        optimize=False,
    )
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    export(arguments.name, arguments.folder)
