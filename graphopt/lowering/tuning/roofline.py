"""Estimates a kernel's time. Nothing here is a measurement of a kernel of ours.

The memory bounds the whole launch. Besides that, the busiest compute unit must get through its
programs, so a kernel with too few of them, which leaves units idle, is as slow as it should be.
"""

from __future__ import annotations

from typing import NamedTuple

from graphopt.ir.polynomial import ceil_div
from graphopt.lowering.tuning.candidates import (
    Tiles,
    head_tiles,
    is_resident,
    lds_bytes,
    registers,
)
from graphopt.lowering.tuning.profile import Profile
from graphopt.rocm.gpus import Gpu
from graphopt.rocm.toolchain import Resources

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
_SOFTMAX_OPERATIONS = 16
_PARTIAL_BYTES = 4
_SHARE_FOR_PARTIALS = 1 / 8
"""Of a kernel's work, in bytes. A split's gain is only modelled, while its traffic is certain."""


class _Work(NamedTuple):
    """Each of `programs` makes `trips` through its loop, and does the rest in each."""

    programs: int
    trips: int
    loaded: int
    operations: int
    flops: int = 0


def least_seconds(profile: Profile[int], gpu: Gpu) -> float:
    """The roofline: the time at the peak of the memory or of the matrix instructions."""
    return max(profile.traffic / gpu.bandwidth, _multiplying_seconds(profile, gpu))


def launch_seconds(
    profile: Profile[int], tiles: Tiles, gpu: Gpu, compiled: Resources | None = None
) -> float:
    """The compiler's figures, if there are any, replace the estimates of registers and LDS."""
    if profile.traits.is_routine:  # Only its traffic is modelled.
        return LAUNCH_SECONDS + LOAD_SECONDS + _streaming_seconds(profile.traffic, gpu)
    work = _work(profile, tiles)
    each_unit = ceil_div(work.programs, gpu.compute_units)
    together = max(min(each_unit, _residency(profile, tiles, gpu, compiled)), 1)
    computing = work.operations / _UNIT_OPERATIONS_A_SECOND
    if work.flops:
        rate = gpu.peak_flops(profile.traits.element_bytes) / gpu.compute_units
        computing += work.flops / (rate * _FLOPS_REACHED)
    computing /= min(together * _working_waves(profile, tiles) / SIMDS, 1)
    trip = _overlapped(computing, work.loaded / _UNIT_BYTES_A_SECOND) + _TRIP_SECONDS
    waiting = LOAD_SECONDS / (together * tiles.stages)
    busiest = each_unit * work.trips * _overlapped(trip, waiting)
    return LAUNCH_SECONDS + _overlapped(busiest, _streaming_seconds(profile.traffic, gpu))


def seconds(profile: Profile[int], tiles: Tiles, gpu: Gpu) -> float:
    """Of all the launches that the unsplit `profile` takes with `tiles`."""
    alone = launch_seconds(profile, tiles, gpu)
    if tiles.split == 1:
        return alone
    traits, (rows, *rest) = profile.traits, profile.extents
    sums = rows * rest[0] * rest[1] if traits.kind == "dot" else rows
    partials = _PARTIAL_BYTES * sums * traits.accumulators * tiles.split
    further = 1 if traits.kind == "dot" else traits.passes - traits.fills_rows
    total = (
        alone + further * (LAUNCH_SECONDS + LOAD_SECONDS) + _streaming_seconds(2 * partials, gpu)
    )
    work = max(profile.traffic, _multiplying_seconds(profile, gpu) / _FLOPS_REACHED * gpu.bandwidth)
    return total * max(partials / (work * _SHARE_FOR_PARTIALS), 1)


def _multiplying_seconds(profile: Profile[int], gpu: Gpu) -> float:
    flops = profile.flops
    assert isinstance(flops, int)
    return flops and flops / gpu.peak_flops(profile.traits.element_bytes)


def _work(profile: Profile[int], tiles: Tiles) -> _Work:
    traits, (m, n, k) = profile.traits, tiles[:3]
    if traits.kind == "dot":
        batch, rows, columns, depth = profile.extents
        return _Work(
            batch * ceil_div(rows, m) * ceil_div(columns, n) * tiles.split,
            ceil_div(ceil_div(depth, k), tiles.split),
            (m * traits.loads[0] + n * traits.loads[1]) * k * traits.element_bytes,
            (m + n) * k * traits.operations // 2 + 3 * m * n * bool(traits.block),
            2 * m * n * k * traits.accumulators,
        )
    if traits.kind == "attention":
        (heads, queries, keys), (depth, width) = profile.extents[:3], head_tiles(profile)
        return _Work(
            heads * ceil_div(queries, m),
            ceil_div(keys, n),
            n * (depth * traits.loads[1] + width * traits.loads[2]) * traits.element_bytes,
            m * n * _SOFTMAX_OPERATIONS + n * depth * traits.operations,
            2 * m * n * (depth + width),
        )
    rows, length, *picks = profile.extents
    loaded = m * n * (traits.loads[0] + traits.fills_rows) * max(traits.element_bytes, 2)
    if traits.kind == "pointwise":
        return _Work(ceil_div(rows, m) * ceil_div(length, n), 1, loaded, m * n * traits.operations)
    passes = picks[0] if picks else 1 if is_resident(profile, tiles) else traits.passes
    trips = ceil_div(ceil_div(length, n), tiles.split) * passes
    return _Work(
        ceil_div(rows, m) * tiles.split, trips, loaded, m * n * traits.operations // max(passes, 1)
    )


def _working_waves(profile: Profile[int], tiles: Tiles) -> int:
    """A wave multiplies whole matrix tiles, so a small tile has work for few."""
    if profile.traits.kind == "dot":
        return min(tiles.waves, tiles.rows * tiles.columns // 256)
    return min(tiles.waves, tiles.rows // 16) if profile.traits.kind == "attention" else tiles.waves


def _residency(profile: Profile[int], tiles: Tiles, gpu: Gpu, compiled: Resources | None) -> int:
    """How many programs one compute unit holds at a time."""
    vgprs = compiled.vgprs if compiled else registers(profile, tiles, gpu)
    lds = compiled.lds_bytes if compiled else lds_bytes(profile, tiles)
    waves = SIMDS * min(512 // max(vgprs, 1), _WAVES_ON_A_SIMD)
    return min(waves // tiles.waves, gpu.lds_bytes // max(lds, 1))


def _streaming_seconds(count: int, gpu: Gpu) -> float:
    return count / (gpu.bandwidth * _BANDWIDTH_REACHED)


def _overlapped(a: float, b: float) -> float:
    return max(a, b) + _OVERLAP_MISSED * min(a, b)
