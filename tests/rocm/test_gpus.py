import pytest

from graphopt import GraphoptError
from graphopt.rocm import gpus
from graphopt.rocm.topology import Device


def names(*given):
    return [gpu.name for gpu in gpus.targets(given)]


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
    ],
)
def test_a_bad_name_is_refused(text, message):
    with pytest.raises(GraphoptError, match=message):
        names(text)


def test_the_variables_work_as_in_aiter(monkeypatch):
    monkeypatch.setattr(gpus, "amd_devices", None)
    monkeypatch.setenv("GPU_ARCHS", "gfx942;gfx950;gfx942")
    assert names() == ["gfx942", "gfx950"]
    assert names("gfx90a") == ["gfx90a"]
    monkeypatch.setenv("CU_NUM", "128")
    assert names() == ["gfx942-128cu", "gfx950-128cu"]
    assert names("gfx942:80") == ["gfx942-80cu"]


def test_native_means_this_machines(monkeypatch):
    monkeypatch.setattr(gpus, "amd_devices", lambda: [Device("gfx942", 228)] * 4)
    assert names() == names("native") == ["gfx942-228cu"]
    monkeypatch.setattr(gpus, "amd_devices", list)
    with pytest.raises(GraphoptError, match="name the targets"):
        names()
