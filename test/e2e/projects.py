"""A model to emit, and the toolchains that build emitted projects."""

import os
import shutil
from pathlib import Path

import pytest

from gpipe_reference.tools import BIN, configured, run
from graphs import Graph

COMPILE = BIN / "gpipe-compile"
# These share a worker, so that ccache compiles the runtime once for all of them.
builds_the_runtime = pytest.mark.xdist_group("emit")


def use_compiler(monkeypatch, folder, cc, cxx):
    monkeypatch.setenv("CC", str(cc))
    monkeypatch.setenv("CXX", str(cxx))
    monkeypatch.setenv("CMAKE_BUILD_TYPE", "None")  # Unoptimised, it compiles in half the time.
    if ccache := shutil.which("ccache"):
        monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", ccache)
        monkeypatch.setenv("CCACHE_BASEDIR", str(folder))


def use_our_compiler(monkeypatch, folder):
    use_compiler(
        monkeypatch, folder, configured("CMAKE_C_COMPILER"), configured("CMAKE_CXX_COMPILER")
    )
    monkeypatch.setenv(
        "CMAKE_PREFIX_PATH", configured("CMAKE_PREFIX_PATH").replace(";", os.pathsep)
    )
    (folder / "toolchain.cmake").write_text("set(CMAKE_COMPILE_WARNING_AS_ERROR ON)\n")
    monkeypatch.setenv("CMAKE_TOOLCHAIN_FILE", str(folder / "toolchain.cmake"))


def imitate_gpu_host(monkeypatch, folder, takes_system_tools):
    """It has cuDNN and NCCL as pip installs them, and perhaps the system's GCC and CMake."""
    system = takes_system_tools and shutil.which("g++", path=os.defpath)
    if system and 12 <= int(run(system, "-dumpversion").split(".")[0]) <= 15:
        use_compiler(monkeypatch, folder, Path(system).with_name("gcc"), system)
        monkeypatch.setenv("PATH", os.defpath, prepend=os.pathsep)
    else:
        use_our_compiler(monkeypatch, folder)
    nvcc = Path(configured("CUDAToolkit_NVCC_EXECUTABLE")).resolve()
    monkeypatch.setenv("CUDAToolkit_ROOT", str(nvcc.parents[1]))
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"))

    packages = [folder / "site" / "nvidia" / name for name in ["cudnn", "nccl"]]
    for package in packages:
        name = package.name
        include = Path(configured(f"GPIPE_{name.upper()}_INCLUDE_DIR"))
        library = Path(configured(f"GPIPE_{name.upper()}_LIBRARY"))
        headers, libraries = include.glob(f"{name}*.h"), library.parent.glob(f"lib{name}*.so.?")
        for place, files in [(package / "include", headers), (package / "lib", libraries)]:
            place.mkdir(parents=True)
            for file in files:
                (place / file.name).symlink_to(file)
    return packages


def layers(folder):
    g = Graph()
    x = g.op("Conv", g.batched(g.normal(8, 3, 6, 6)), g.weight(g.normal(4, 3, 3, 3)))
    x = g.op("MatMul", g.op("Flatten", g.op("Tanh", x)), g.weight(g.normal(64, 5)))
    g.output(g.op("Softmax", x, name="the last node"))
    return g, *g.save(folder, labels=g.normal(8, 5))


def assert_has_licences(project):
    """Conda's packages always come with a licence. For others, the build may have found none."""
    for library, variable in {"CLI11": "CLI11", "nlohmann-json": "JSON", "zlib": "ZLIB"}.items():
        prefix = Path(configured(f"GPIPE_{variable}_INCLUDE_DIR")).parent
        if (prefix / "conda-meta").exists() or any(BIN.parent.glob(f"licences/{library}/*")):
            assert any(project.glob(f"third_party/licences/{library}/*")), f"no licence: {library}"
