"""Says what is installed, and what is missing."""

from __future__ import annotations

from argparse import Namespace

from graphopt.cli.common import Outcome
from graphopt.errors import printable
from graphopt.rocm.advice import advise
from graphopt.rocm.installation import Machine, inspect_machine
from graphopt.version import __version__


def main(arguments: Namespace) -> Outcome:
    found = inspect_machine(Machine())
    advice, (rocms, gpus, torch, triton) = advise(found), found
    places = (
        " ".join(filter(None, (x.packaging, x.version, x.path and f"in {x.path}"))) for x in rocms
    )
    facts = {
        "graphopt": __version__,
        "ROCm": found.rocm_version
        and found.rocm_version + " (torch's)" * bool(torch and torch.rocm),
        "Packaging": "; ".join(places) or (found.rocm_version and "inside torch's wheel"),
        "AMD GPUs": ", ".join(f"{gpu.arch} with {gpu.compute_units} CUs" for gpu in gpus),
        "torch": torch and f"{torch.version}, built for {torch.build}",
        "Triton": triton and " ".join([triton.version, *(f"({x})" for x in triton.packages)]),
    }
    lines = [f"{name:11}{printable(str(fact or 'none'))}" for name, fact in facts.items()]
    lines += ["", advice.verdict, *(f"    {printable(command)}" for command in advice.commands)]
    data = {
        "graphopt": __version__,
        "rocm": found.rocm_version,
        "installations": [x._asdict() for x in rocms],
        "gpus": [x._asdict() for x in gpus],
        "torch": torch and torch._asdict(),
        "triton": triton and triton._asdict(),
    }
    return Outcome("\n".join(lines), data | advice._asdict())
