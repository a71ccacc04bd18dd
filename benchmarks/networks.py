"""Downloads and exports the benchmark networks: python benchmarks/networks.py FOLDER [NAME ...]

Each becomes NAME.onnx, as its exporter leaves it, with two feeds: NAME.0.npz and NAME.1.npz.
"""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

Feed = dict[str, np.ndarray]
_random = np.random.default_rng(1)


@dataclass
class Network:
    feeds: list[Feed]
    hub_file: tuple[str, str] | None = None
    """The repository and path of a model that is published as ONNX."""
    build: Callable[[], nn.Module] | None = None
    dynamic_axes: dict[int, str] = field(default_factory=lambda: {0: "batch"})
    dynamo: bool = False

    def module(self) -> nn.Module:
        assert self.build is not None
        torch.manual_seed(1)
        return _Positional(self.build(), list(self.feeds[0])).eval()


class _Positional(nn.Module):
    """Takes tensors in the feed's order, and returns the main output alone."""

    def __init__(self, inner: nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.inner, self.keywords = inner, keywords

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        output = self.inner(**dict(zip(self.keywords, tensors)))
        return output if torch.is_tensor(output) else output[0]


class _Denoiser(nn.Module):
    """A three-level U-Net with random weights, made of a diffusion model's operators."""

    def __init__(self, width: int = 64, levels: int = 3) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv2d(4, width, 3, padding=1), nn.Conv2d(width, 4, 1)
        self.down, self.up = (nn.ModuleList(_stage(width) for _ in range(levels)) for _ in "du")

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        kept = []
        for stage in self.down:
            x = nn.functional.max_pool2d(kept[-1], 2) if kept else self.enter(latent)
            kept.append(x := x + stage(x))
        for stage in self.up:
            finer = kept.pop()
            x = stage(finer + nn.functional.interpolate(x, finer.shape[-2:], mode="bilinear"))
        return self.leave(x)


def _stage(width: int) -> nn.Module:
    norm = nn.GroupNorm(8, width)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return nn.Sequential(norm, nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))


def _hub(name: str, *, causal: bool = False) -> Callable[[], nn.Module]:
    loader = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    return lambda: loader.from_pretrained(
        name, **settings, **{"use_cache": False} if causal else {}
    )


def _sentences(*, segments: bool) -> list[Feed]:
    feeds = []
    for shape in ((1, 32), (3, 17)):
        ids = _random.integers(10, 1000, shape)
        visible = np.arange(shape[1]) < shape[1] - 4 * np.arange(shape[0])[:, None]
        feeds.append({"input_ids": ids, "attention_mask": visible.astype(np.int64)})
        if segments:
            feeds[-1]["token_type_ids"] = 0 * ids
    return feeds


def _noise(name: str, *shapes: tuple[int, ...]) -> list[Feed]:
    return [{name: _random.standard_normal(shape, np.float32)} for shape in shapes]


def _phonemes(count: int) -> Feed:
    noiseless = np.float32([0, 1, 0])
    ids = _random.integers(1, 100, (1, count))
    return {"input": ids, "input_lengths": np.int64([count]), "scales": noiseless}


def _language_model(name: str) -> Network:
    axes = {0: "batch", 1: "sequence"}
    return Network(_sentences(segments=False), None, _hub(name, causal=True), axes, dynamo=True)


_MINILM = "Xenova/all-MiniLM-L6-v2"
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PICTURES = _noise("pixel_values", (1, 3, 224, 224), (2, 3, 224, 224))
NETWORKS = {
    "distilgpt2": _language_model("distilbert/distilgpt2"),
    "minilm": Network(
        _sentences(segments=True),
        (_MINILM, "onnx/model.onnx"),
        _hub("sentence-transformers/all-MiniLM-L6-v2"),
        {0: "batch", 1: "sequence"},
    ),
    "minilm-int8": Network(_sentences(segments=True), (_MINILM, "onnx/model_quantized.onnx")),
    "piper": Network([_phonemes(24), _phonemes(9)], _VOICE),
    "resnet50": Network(_PICTURES, build=_hub("microsoft/resnet-50"), dynamo=True),
    "smollm2": _language_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "unet": Network(
        _noise("latent", (1, 4, 64, 64), (2, 4, 32, 48)),
        build=_Denoiser,
        dynamic_axes={0: "batch", 2: "height", 3: "width"},
    ),
    "vit": Network(_PICTURES, build=_hub("google/vit-base-patch16-224")),
    "whisper-encoder": Network(
        _noise("input_features", (1, 80, 3000), (2, 80, 3000)),
        build=lambda: _hub("openai/whisper-tiny")().encoder,
    ),
}


def export(network: Network, path: Path) -> None:
    example = network.feeds[1]  # No size in it is 1, which an exporter would take as fixed.
    settings: dict[str, object] = {"input_names": list(example), "output_names": ["output"]}
    if network.dynamo:
        free = dict.fromkeys(network.dynamic_axes, torch.export.Dim.DYNAMIC)
        settings |= {"dynamic_shapes": [(free,) * len(example)], "opset_version": 18}
        settings |= {"optimize": False, "external_data": False}
    else:
        settings |= {"dynamic_axes": dict.fromkeys(example, network.dynamic_axes)}
        settings |= {"opset_version": 17}
    tensors = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(network.module(), tensors, path, dynamo=network.dynamo, **settings)


def fetch(folder: Path, name: str) -> Path:
    """The network's ONNX file in `folder`, which is made if it is not there."""
    network, path = NETWORKS[name], folder / f"{name}.onnx"
    if not path.with_suffix(".1.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        if network.hub_file:
            shutil.copyfile(hf_hub_download(*network.hub_file), path)
        else:
            export(network, path)
        for number, feed in enumerate(network.feeds):
            np.savez(path.with_suffix(f".{number}.npz"), **feed)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(NETWORKS)}")
    arguments = parser.parse_args()
    for chosen in arguments.names or NETWORKS:
        print(fetch(arguments.folder, chosen), flush=True)
