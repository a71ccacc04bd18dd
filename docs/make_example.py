"""Compiles block.onnxtxt, and writes what each stage makes into architecture.md."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).with_name("architecture.md")
MODEL = PAGE.with_name("block.onnxtxt")
BLOCK = re.compile(r"^```text (?P<stage>\w+)\n.*?^```", re.M | re.S)


def stages(folder: Path) -> dict[str, str]:
    flags = ["--dim", "N=256", "--arch", "gfx942", "--dump", folder, "-o", folder / "block.gopt"]
    subprocess.run([sys.executable, "-m", "graphopt", "compile", MODEL, "-q", *flags], check=True)

    def read(pattern: str) -> str:
        return min(folder.glob(pattern)).read_text("utf-8")

    fused = read("*-fuse.txt")
    steps = json.loads(read("gfx942/plan.json"))["steps"]
    launches = [step["schedules"][0]["launches"][0] for step in steps]
    return {
        "file": MODEL.read_text("utf-8"),
        "fused": fused[fused.index("\n{") + 1 :],
        "loop_ir": read("*-loop_ir.txt").partition("\nt7:")[0],
        "groups": re.sub(r"^  (%|store).*\n?", "", read("loops.txt"), flags=re.M),
        "source": read(f"gfx942/{launches[0]['kernel']}.py"),
        "launches": "\n".join(map(json.dumps, launches)),
    }


def page() -> str:
    with tempfile.TemporaryDirectory() as folder:
        texts = stages(Path(folder))
    return BLOCK.sub(
        lambda block: f"```text {block['stage']}\n{texts[block['stage']].strip()}\n```",
        PAGE.read_text("utf-8"),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
