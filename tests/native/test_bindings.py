"""Builds the C++ modules in other ways. Each build must give the same bits as the installed one."""

import json
import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
import pytest

from tests.native.test_sanitizers import FLAGS, PACKAGE, SANITIZERS
from tests.native.use_bindings import MODULES, digests

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="loads the sanitizers in the way of Linux")

NANOBIND = Path(nanobind.include_dir()).parent
HEADERS = [NANOBIND / "include", NANOBIND / "ext/robin_map/include", sysconfig.get_path("include")]
SHARED = ["-fPIC", "-fvisibility=hidden", *(f"-isystem{folder}" for folder in HEADERS)]
OURS = [*FLAGS, *SHARED, "-O0", f"-I{PACKAGE / 'native'}"]  # Optimising takes longer than it saves here.
PLAIN_LOOPS = "-DCONFORMAL_PLAIN_LOOPS"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout.strip()


def source_of(module):
    return PACKAGE / MODULES[module] / "native/bindings.cpp"


@pytest.fixture(scope="module")
def expected():
    return digests()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("nanobind") / "nanobind.o"
    run("clang++", "-std=c++17", "-fno-strict-aliasing", *SHARED, "-c", NANOBIND / "src/nb_combined.cpp", "-o", path)
    return path


def digests_of_build(folder, library, compiler, flags, **environment):
    for module in MODULES:
        run(compiler, *OURS, *flags, "-shared", source_of(module), library, "-o", folder / f"{module}.so")
    program = [sys.executable, "-m", "tests.native.use_bindings", folder]
    return json.loads(run(*program, cwd=PACKAGE.parent, env=os.environ | environment))


def test_clang_under_the_sanitizers(expected, library, tmp_path):
    # Python links neither library, and the sanitizer must find C++'s at the start to follow exceptions.
    names = [f"libclang_rt.asan-{platform.machine()}.so", "libstdc++.so.6"]
    preloaded = " ".join(run("clang++", f"-print-file-name={name}") for name in names)
    # Python and torch leave memory to the end of the process.
    environment = {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}
    assert digests_of_build(tmp_path, library, "clang++", [*SANITIZERS, "-shared-libasan"], **environment) == expected


def test_gcc_without_vector_extensions(expected, library, tmp_path):
    assert digests_of_build(tmp_path, library, "g++", [PLAIN_LOOPS]) == expected


def test_clang_compiles_without_vector_extensions():
    run("clang++", *OURS, PLAIN_LOOPS, "-fsyntax-only", *map(source_of, MODULES))
