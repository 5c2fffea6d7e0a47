"""Compiles each C++ program in this folder under the address and undefined-behaviour sanitizers, and runs it."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PACKAGE = HERE.parents[1] / "conformal_torch"
FLAGS = ["-std=c++20", "-O1", "-g1", "-pthread", "-ffp-contract=off", "-Wall", "-Wextra", "-D_GLIBCXX_ASSERTIONS"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


@pytest.mark.parametrize("source", sorted(HERE.glob("*.cpp")), ids=lambda path: path.stem)
def test_program_passes_under_sanitizers(source, tmp_path):
    program = tmp_path / source.stem
    includes = [f"-I{PACKAGE}", f"-I{PACKAGE / 'native'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *FLAGS, *SANITIZERS, *includes, source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
