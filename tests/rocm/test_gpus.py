import re

import pytest

from graphopt import GraphoptError
from graphopt.rocm import probe, targets
from graphopt.rocm.gpus import gpu_named
from graphopt.rocm.toolchain import assembly_of, compile_kernel
from graphopt.rocm.topology import Device, visible_devices
from tests.lowering.support import launches_of
from tests.support import parse


def names(*given):
    return [gpu.name for gpu in targets.targets(given)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("MI300X", "gfx942"),
        ("mi355x", "gfx950"),
        ("mi308x", "gfx942-80cu"),
        ("RX 7900 XTX", "gfx1100"),
        ("gfx942:80", "gfx942-80cu"),
        ("gfx942-80cu", "gfx942-80cu"),
        ("mi300x:38", "gfx942-38cu"),
        ("gfx90a:sramecc+:xnack-", "gfx90a"),
        ("RX 7800 XT", "gfx1101"),
        ("gfx1151:32", "gfx1151-32cu"),
        ("sm80:108", "sm80-108cu"),
    ],
)
def test_products_and_unit_counts(text, name):
    assert names(text) == [name]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gfx943", "did you mean 'gfx942'"),
        ("gfx942:0", "not a count"),
        ("gfx942:x", "not a count"),
        ("", "unknown"),
        ("gfx943:80", "cannot build kernels for gfx943"),
    ],
)
def test_a_bad_name_is_refused(text, message):
    with pytest.raises(GraphoptError, match=message):
        names(text)


def test_the_variables_work_as_in_aiter(monkeypatch):
    monkeypatch.setattr(targets, "visible_devices", None)
    monkeypatch.setenv("GPU_ARCHS", "gfx942;gfx950;gfx942")
    assert names() == ["gfx942", "gfx950"]
    assert names("gfx90a") == ["gfx90a"]
    monkeypatch.setenv("CU_NUM", "128")
    assert names() == ["gfx942-128cu", "gfx950-128cu"]
    assert names("gfx942:80") == ["gfx942-80cu"]


def test_native_means_this_machines(monkeypatch):
    monkeypatch.setattr(targets, "visible_devices", lambda _: [Device("gfx942", 228)] * 4)
    assert names() == names("native") == ["gfx942-228cu"]
    monkeypatch.setattr(targets, "visible_devices", lambda _: [])
    with pytest.raises(GraphoptError, match="name the targets"):
        names()


def test_native_leaves_out_graphics_that_triton_cannot_build_for(monkeypatch, caplog):
    devices = [Device("gfx803", 2), Device("gfx1100", 96)]
    monkeypatch.setattr(targets, "visible_devices", lambda _: devices)
    assert names() == ["gfx1100"]
    assert "gfx803 is left out" in caplog.text
    del devices[1]
    with pytest.raises(GraphoptError, match="cannot build kernels for gfx803"):
        names()


def test_the_probe_accepts_what_triton_builds(monkeypatch):
    monkeypatch.setattr(probe, "_ALWAYS_BUILT", set())
    assert probe.is_buildable.__wrapped__("gfx1151")


@pytest.mark.parametrize(
    ("variables", "units"),
    [
        ({}, [1, 2, 3]),
        ({"HIP_VISIBLE_DEVICES": "2, 0"}, [3, 1]),
        ({"HIP_VISIBLE_DEVICES": "1,1,0,7,2"}, [2, 1]),
        ({"HIP_VISIBLE_DEVICES": "-1"}, []),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "1"}, [2]),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
        ({"ROCR_VISIBLE_DEVICES": "1,1,0"}, [2]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-a3,1", "HIP_VISIBLE_DEVICES": "0"}, [3]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-a"}, []),
    ],
    ids=str,
)
def test_only_the_gpus_that_hip_would_show_are_visible(three_gpus, variables, units):
    assert [x.compute_units for x in visible_devices(variables, three_gpus)] == units


def test_a_gpu_may_pass_for_another(three_gpus):
    found = visible_devices({"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, three_gpus)
    assert {x.arch for x in found} == {"gfx1100"}


@pytest.fixture
def three_gpus(tmp_path):
    for n in (1, 2, 3):
        (node := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{n}").mkdir(parents=True)
        figures = f"simd_count {4 * n}\ngfx_target_version 110003\nunique_id {0xA0 + n << 56}\n"
        (node / "properties").write_text(figures)
    return tmp_path


@pytest.mark.parametrize("arch", sorted(x for x in probe._ALWAYS_BUILT if x.startswith("gfx")))
def test_each_architecture_that_is_not_probed_gets_matrix_instructions(arch):
    model = parse("(float16[64, 64] a, float16[64, 64] b) => (y) { y = MatMul(a, b) }")
    (launch,) = launches_of(model, gpu := gpu_named(arch))
    assert re.search("v_mfma|v_wmma", assembly_of(compile_kernel(launch.kernel, gpu)))


def test_gfx1200_multiplies_in_float8():
    model = parse(
        """(float8e4m3fn[64, 256] a, float8e4m3fn[256, 128] b) => (y) <float s = {0.5}> {
        c = DequantizeLinear(a, s) d = DequantizeLinear(b, s) y = MatMul(c, d) }""",
        21,
    )
    launch = launches_of(model, gpu := gpu_named("rx9060xt"))[0]
    assert "_fp8_fp8" in assembly_of(compile_kernel(launch.kernel, gpu))
