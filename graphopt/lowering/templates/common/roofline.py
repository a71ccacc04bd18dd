"""Estimates a kernel's time. Nothing here is a measurement of a kernel of ours.

The memory bounds the whole launch. Besides that, the busiest compute unit must get through its
programs, so a kernel with too few of them, which leaves units idle, is as slow as it should be.
"""

from __future__ import annotations

from typing import NamedTuple

from graphopt.ir.symbolic.polynomial import ceil_div
from graphopt.lowering.templates.common.problem import Problem
from graphopt.plan.tiles import Tiles
from graphopt.rocm.gpus import Gpu

# The best that AMD's tuned GEMMs (aiter) reach on an MI300X: 3.0 µs, 3.6 TB/s and 1268 TFLOPS.
LAUNCH_SECONDS = 3.0e-6
_BANDWIDTH_REACHED = 3.6 / 5.3
_FLOPS_REACHED = 1268 / 2615
# Assumed for every GPU: about 2 GHz, with 32 bytes from the caches and 64 lanes in each cycle.
_UNIT_BYTES_A_SECOND = 64e9
_UNIT_OPERATIONS_A_SECOND = 128e9
LOAD_SECONDS = 0.6e-6
_TRIP_SECONDS = 0.03e-6
SIMDS, _WAVES_ON_A_SIMD = 4, 8
_OVERLAP_MISSED = 0.1
_PARTIAL_BYTES = 4
_SHARE_FOR_PARTIALS = 1 / 8
"""Partial sums should stay below this share of a kernel's work.

Their cost is certain, their gain not.
"""


class Work(NamedTuple):
    """Each of `programs` makes `trips` through its loop, and does the rest in each trip."""

    programs: int
    trips: int
    loaded: int
    operations: int
    waves: int
    """This many of a program's waves have something to compute."""
    flops: int = 0


class Footprint(NamedTuple):
    registers: int
    """One lane needs this many."""
    lds_bytes: int = 0


def least_seconds(problem: Problem, gpu: Gpu) -> float:
    """Returns the roofline: the time at the peak of the memory or of the matrix instructions."""
    return max(problem.traffic / gpu.bandwidth, _multiplying_seconds(problem, gpu))


def traffic_seconds(problem: Problem, gpu: Gpu) -> float:
    """Estimates a launch of which only the traffic is known."""
    return LAUNCH_SECONDS + LOAD_SECONDS + _streaming_seconds(problem.traffic, gpu)


def work_seconds(problem: Problem, tiles: Tiles, work: Work, needs: Footprint, gpu: Gpu) -> float:
    each_unit = ceil_div(work.programs, gpu.compute_units)
    together = max(min(each_unit, _residency(tiles, needs, gpu)), 1)
    computing = work.operations / _UNIT_OPERATIONS_A_SECOND
    if work.flops:
        rate = gpu.peak_flops(problem.element_bytes) / gpu.compute_units
        computing += work.flops / (rate * _FLOPS_REACHED)
    computing /= min(together * work.waves / SIMDS, 1)
    trip = _overlapped(computing, work.loaded / _UNIT_BYTES_A_SECOND) + _TRIP_SECONDS
    waiting = LOAD_SECONDS / (together * tiles.stages)
    busiest = each_unit * work.trips * _overlapped(trip, waiting)
    return LAUNCH_SECONDS + _overlapped(busiest, _streaming_seconds(problem.traffic, gpu))


def split_seconds(problem: Problem, first: float, parts: int, further: int, gpu: Gpu) -> float:
    """Adds `further` launches, and the traffic of the sums' `parts`, to the first one's time."""
    partials = _PARTIAL_BYTES * parts
    total = (
        first + further * (LAUNCH_SECONDS + LOAD_SECONDS) + _streaming_seconds(2 * partials, gpu)
    )
    work = max(problem.traffic, _multiplying_seconds(problem, gpu) / _FLOPS_REACHED * gpu.bandwidth)
    return total * max(partials / (work * _SHARE_FOR_PARTIALS), 1)


def _residency(tiles: Tiles, needs: Footprint, gpu: Gpu) -> int:
    """Returns how many programs one compute unit holds at a time."""
    waves = SIMDS * min(512 // max(needs.registers, 1), _WAVES_ON_A_SIMD)
    return min(waves // tiles.waves, gpu.lds_bytes // max(needs.lds_bytes, 1))


def _multiplying_seconds(problem: Problem, gpu: Gpu) -> float:
    flops = problem.flops
    return flops and flops / gpu.peak_flops(problem.element_bytes)


def _streaming_seconds(count: int, gpu: Gpu) -> float:
    return count / (gpu.bandwidth * _BANDWIDTH_REACHED)


def _overlapped(a: float, b: float) -> float:
    return max(a, b) + _OVERLAP_MISSED * min(a, b)
