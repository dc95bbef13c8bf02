"""Small things that several test modules share."""

import re
import shutil
import subprocess

import pytest

from gpipe_reference.tools import ROOT, attempt, configured

needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or attempt("unshare", "-rm", "true").returncode != 0,
    reason="this user cannot make a namespace",
)

UNSAVED = "warning: without --checkpoint, the trained weights are thrown away when the run ends\n"

DRIVER = """
#include <string.h>
static const char *names[] = {"NVIDIA GeForce RTX 4090", "NVIDIA Unheard Of"};
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetName(char *name, int size, int gpu) { strncpy(name, names[gpu], size); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int gpu) { *bytes = (size_t)12 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
  static const int values[] = {[16] = 40, [36] = 9000000, [37] = 192, [75] = MAJOR, [76] = MINOR};
  *value = values[attribute];
  return 0;
}
"""


def write_driver(folder, gpus, architecture):
    """With `folder` in LD_LIBRARY_PATH, gpipe's tools find one or two GPUs of that architecture."""
    macros = [f"-DGPUS={gpus}", f"-DMAJOR={architecture // 10}", f"-DMINOR={architecture % 10}"]
    command = [configured("CMAKE_C_COMPILER"), *macros, "-shared", "-fPIC", "-xc", "-"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1"], input=DRIVER, text=True, check=True)


def assert_refused(folder, command, *phrases, status=1):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    result = attempt(*command)
    assert result.returncode == status, result.stderr
    assert result.stderr.count("error: ") == 1
    for phrase in phrases:
        assert phrase in result.stderr
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def blocks_of(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
