"""The folders of lib are libraries, and each includes only what lib/CMakeLists.txt lets it."""

import re

from gpipe_reference.tools import ROOT

LIB = ROOT / "lib"


def read_layers():
    """For each folder, all that it may include. One that is named too early is a KeyError."""
    layers = {}
    for call in re.findall(
        r"^gpipe_library\((.*?)\)", (LIB / "CMakeLists.txt").read_text(), re.M | re.S
    ):
        folder, *words = call.partition("LINK")[0].split()
        used = words[words.index("USES") + 1 :] if "USES" in words else []
        layers[folder] = {folder}.union(*(layers[other] for other in used))
    return layers


def test_every_folder_is_a_library():
    assert set(read_layers()) == {path.name for path in LIB.iterdir() if path.is_dir()}


def test_includes_point_one_way():
    layers = read_layers()
    wrong = [
        f"{file.relative_to(ROOT)} includes {folder}"
        for own, allowed in layers.items()
        for file in (LIB / own).rglob("*.[hc]*")
        for folder in re.findall(r'#include "(\w+)/', file.read_text())
        if folder in layers and folder not in allowed
    ]
    assert wrong == []


def test_the_compiler_sees_the_runtime_through_one_header():
    runtime = {path.name for path in (ROOT / "runtime").iterdir()} - {"formats"}
    seen = {
        header
        for folder in ["dialects", "lib"]
        for file in (ROOT / folder).rglob("*.[hc]*")
        for header in re.findall(r'#include "([\w/]+\.h)"', file.read_text())
        if header.partition("/")[0] in runtime or (ROOT / "runtime" / "include" / header).exists()
    }
    assert seen == {"gpipe/contract.h"}
