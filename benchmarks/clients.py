"""Runs programs from PyPI through `python -m graphopt.compat`, and compares their answers.

    python benchmarks/clients.py [--arch gfx942] [CLIENT ...]

It needs rapidocr-onnxruntime, faster-whisper, piper-tts, fastembed, magika and silero-vad. Each
client runs on onnxruntime, on the optimized graph, and on kernels in the emulator.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
SENTENCE = "The quick brown fox jumps."
EMULATED = """
import runpy, sys
from tests.emulator import emulated
with emulated(sys.argv.pop(1), lazy=True):
    runpy.run_module("graphopt.compat", run_name="__main__")
"""


def rapidocr():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (320, 96), "white")
    font = ImageFont.load_default(26)
    ImageDraw.Draw(page).text((10, 10), "Invoice 2047\nTotal: 318.50", "black", font)
    lines, _ = RapidOCR(det_limit_side_len=96)(np.asarray(page))
    return [text for _, text, _ in lines], [float(score) for *_, score in lines]


def tone():
    seconds = np.arange(512 * 24) / 16000
    voice = sum(np.sin(2 * np.pi * 140 * n * seconds * (1 + seconds / 4)) / n for n in range(1, 20))
    return (voice * np.sin(9 * seconds) ** 2 / 4).astype(np.float32)


def faster_whisper():
    from faster_whisper.vad import get_vad_model

    return [], get_vad_model()(tone()).ravel().tolist()


def silero_vad():
    import torch
    from silero_vad import load_silero_vad

    detector = load_silero_vad(onnx=True)
    return [], [detector(chunk, 16000).item() for chunk in torch.from_numpy(tone()).split(512)]


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json")]
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    (chunk,) = PiperVoice.load(*files).synthesize("Hello.", steady)
    return [], chunk.audio_float_array.tolist()


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    return [], np.ravel(list(TextEmbedding(name).embed([SENTENCE, "Hello."]))).tolist()


def magika():
    from magika import Magika

    found = Magika().identify_path(ROOT / "LICENSE"), Magika().identify_path(ROOT / ".ci" / "run")
    return [str(x.output.label) for x in found], [x.score for x in found]


CLIENTS = {x.__name__: x for x in (rapidocr, faster_whisper, silero_vad, piper, fastembed, magika)}


def answer(*words):
    done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    notes = [line for line in done.stderr.splitlines() if "ONNX Runtime" in line]
    return *json.loads(done.stdout.splitlines()[-1]), notes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="*", default=list(CLIENTS))
    parser.add_argument("--arch", default="gfx942")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.alone:
        print(json.dumps(CLIENTS[given.clients[0]]()))
        return
    ways = {
        "optimized": ["-m", "graphopt.compat"],
        "kernels": ["-c", EMULATED, given.arch, "--backend", "triton"],
    }
    for name in given.clients:
        texts, numbers, _ = answer(__file__, "--alone", name)
        for way, words in ways.items():
            own_texts, own, notes = answer(*words, __file__, "--alone", name)
            is_same = own_texts == texts and len(own) == len(numbers)
            error = np.abs(np.subtract(own, numbers)).max() if is_same else np.inf
            print(f"{name:15}{way:10}{error:8.0e}  {texts or ''}", *notes, sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
