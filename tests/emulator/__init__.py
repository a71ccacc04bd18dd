"""Executes on the CPU what Triton's compiler makes for an AMD GPU. See README.md."""

from .errors import CaptureFault, KernelFault, NotEmulated
from .graphs import Graph
from .launcher import ARCHS, Emulation, emulated
from .native import Executable, obstacle

__all__ = [
    "ARCHS",
    "CaptureFault",
    "Emulation",
    "Executable",
    "Graph",
    "KernelFault",
    "NotEmulated",
    "emulated",
    "obstacle",
]
