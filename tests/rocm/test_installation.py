"""Each packaging of ROCm, as a folder tree."""

import tomllib

import pytest

from graphopt.rocm.advice import advise, runtime_clash
from graphopt.rocm.installation import Machine, inspect_machine, missing_build_tool
from tests.support import ROOT

NODES = "sys/class/kfd/kfd/topology/nodes"
CPU = {f"{NODES}/0/properties": "cpu_cores_count 64\nsimd_count 0\ngfx_target_version 0\n"}
MI300X = CPU | {
    f"{NODES}/1/properties": "simd_count 1216\nsimd_per_cu 4\ngfx_target_version 90402\n"
}
CLASSIC = {
    "opt/rocm-7.1.1/.info/version": "7.1.1-38\n",
    "opt/rocm-7.1.1/lib/libamdhip64.so": "",
    "opt/rocm": "->rocm-7.1.1",
}
THEROCK = {
    "opt/rocm/core-7.12/.info/version": "7.12.0\n",
    "opt/rocm/core-7.12/lib/libamdhip64.so.7": "",
    "opt/rocm/core": "->core-7.12",
    "opt/rocm/lib": "->core/lib",
}
DPKG = "Package: bash\nStatus: install ok installed\nVersion: 5.2\n\nPackage: amdrocm-runtime7.12\nStatus: {}\nVersion: 7.12.0-1\n"


def package(name, version):
    return {
        f"site/{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    }


def torch(version, hip=None, cuda=None):
    return {
        "site/torch/version.py": f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
    }


def triton(name, version="3.6.0"):
    return package(name, version) | {"site/triton/__init__.py": f"__version__ = {version!r}\n"}


@pytest.fixture
def machine(tmp_path):
    def inspect(files, **variables):
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if text.startswith("->"):
                path.symlink_to(text[2:])
            else:
                path.write_text(text)
                path.chmod(0o755)
        variables = {
            name: str(tmp_path / path) for name, path in ({"PATH": "bin"} | variables).items()
        }
        return inspect_machine(Machine(tmp_path, [str(tmp_path / "site")], variables))

    return inspect


@pytest.mark.parametrize(
    ("files", "packaging", "version", "index"),
    [
        (CLASSIC, "classic", "7.1.1", 'download.pytorch.org/whl/rocm7.1 "torch"'),
        (
            THEROCK | {"var/lib/dpkg/status": DPKG.format("install ok installed")},
            "TheRock deb",
            "7.12.0",
            "whl/gfx94X-dcgpu/",
        ),
        (
            THEROCK | {"bin/rpm": "#!/bin/sh\necho amdrocm-runtime7.12 7.12.0"},
            "TheRock rpm",
            "7.12.0",
            "whl/gfx94X-dcgpu/",
        ),
        (
            CLASSIC | {"var/lib/dpkg/status": DPKG.format("deinstall ok config-files")},
            "classic",
            "7.1.1",
            "rocm7.1",
        ),
        (
            package("rocm_sdk_core", "7.14.0") | {"site/_rocm_sdk_core/lib/x": ""},
            "TheRock wheels",
            "7.14.0",
            'multi-arch/ "torch[device-gfx942]"',
        ),
        (package("rocm_sdk_core", "10.0.0"), "TheRock wheels", "10.0.0", "whl-next"),
    ],
)
def test_each_packaging_gets_its_torch(machine, files, packaging, version, index):
    found = machine(files | MI300X)
    assert [(x.packaging, x.version) for x in found.rocms] == [(packaging, version)]
    assert found.gpus == [("gfx942", 304)]
    install, extra = advise(found).commands
    assert index in install and "graphopt[rocm]" in extra


def test_rocm_is_found_by_variable_or_by_hipcc(machine):
    files = {
        "a/.info/version": "6.4.0",
        "b/.info/version": "7.0.2",
        "b/bin/hipcc": "",
        "bin/hipcc": "->../b/bin/hipcc",
    }
    assert [x.version for x in machine(files, ROCM_PATH="a").rocms] == ["6.4.0", "7.0.2"]


def test_each_kind_of_gpu_is_named(machine):
    nodes = {2: (440, 4, 90010), 10: (192, 2, 110000)}
    files = {
        f"{NODES}/{n}/properties": "simd_count {}\nsimd_per_cu {}\ngfx_target_version {}\n".format(
            *x
        )
        for n, x in nodes.items()
    }
    assert machine(CPU | files).gpus == [("gfx90a", 110), ("gfx1100", 96)]


def test_a_rocm_torch_has_the_last_word_and_is_left_alone(machine):
    found = machine(CLASSIC | torch("2.11.0+rocm7.2", "7.2.26015") | triton("triton_rocm"))
    assert found.rocm_version == "7.2"
    assert advise(found).commands == ['pip install "graphopt[rocm]"']
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert extras["rocm"] == ["torch"]


def test_a_cuda_torch_beside_an_amd_gpu_is_replaced(machine):
    found = machine(CLASSIC | MI300X | torch("2.13.0", cuda="13.0") | triton("triton"))
    assert advise(found).commands[0] == "pip uninstall --yes torch triton"


def test_two_tritons_are_sorted_out(machine):
    advice = advise(
        machine(
            torch("2.11.0+rocm7.2", "7.2.1") | triton("triton_rocm") | triton("triton", "3.9.0")
        )
    )
    assert "overwrite each other" in advice.verdict
    assert advice.commands[1].endswith('rocm7.2 "torch==2.11.0+rocm7.2"')


def test_two_builds_of_onnx_runtime_are_sorted_out(machine):
    assert runtime_clash(machine(package("onnxruntime_migraphx", "1.25.0"))) is None
    assert runtime_clash(machine(package("onnxruntime", "1.26.0"))).commands == [
        "pip uninstall --yes onnxruntime-migraphx onnxruntime",
        "pip install onnxruntime-migraphx==1.25.0",
    ]


def test_the_manuals_command_installs_everything_but_onnx_runtime():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    others = " ".join(f'"{x}"' for x in needed if not x.startswith("onnxruntime"))
    command = f"pip install --no-deps . && pip install {others}"
    assert command in (ROOT / "docs" / "serving.md").read_text("utf-8")


def test_what_tritons_launcher_lacks_is_named(tmp_path):
    def lacking(**variables):
        return missing_build_tool(
            Machine(tmp_path, [], {"PATH": str(tmp_path), **variables}, tmp_path)
        )

    assert lacking() == "a C compiler"
    (tmp_path / "clang").touch(0o755)
    assert lacking() == "Python.h"
    (tmp_path / "Python.h").touch()
    assert (lacking(), lacking(CC="other")) == (None, "a C compiler")


def test_a_machine_with_nothing(machine, command):
    assert advise(machine({})).commands == ['pip install "graphopt[triton]"']
    assert command("doctor")["triton"]["version"]
