"""Which cards a build compiles for, given what nvcc and nvidia-smi report."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).parents[2] / "cmake/cuda_targets.cmake"
CUDA_12_3 = "sm_75 sm_80 sm_86 sm_87 sm_89 sm_90"
CUDA_13 = CUDA_12_3 + " sm_100 sm_103 sm_110 sm_120 sm_121"


def configure(folder, wanted, known, cards):
    for name, lines in ("nvcc", known), ("nvidia-smi", cards):
        (folder / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (folder / name).chmod(0o755)
    (folder / "ask.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.22)\ninclude("{MODULE}")\n'
        f'latens_cuda_targets(targets "{wanted}" nvcc)\nmessage("${{targets}}")\n'
    )
    command = [shutil.which("cmake"), "-P", folder / "ask.cmake"]
    return subprocess.run(command, env=os.environ | {"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("wanted", "known", "cards", "expected"),
    [
        ("all", CUDA_13, "8.6", "80-real;86-real;89-real;100-real;120-real;90"),
        ("all", CUDA_12_3, "", "80-real;86-real;89-real;90"),
        ("native", CUDA_13, "9.0 9.0", "90"),
        ("native", CUDA_13, "8.9 12.0 7.5", "89-real;120"),
        ("native", CUDA_12_3, "10.0", "90"),
        ("native", CUDA_13, "", "80-real;90"),
        ("native", CUDA_13, "No devices were found", "80-real;90"),
        ("86;90-real", CUDA_13, "12.0", "86-real;90-real"),
    ],
)
def test_targets(tmp_path, wanted, known, cards, expected):
    assert configure(tmp_path, wanted, known, cards).stderr.strip() == expected


@pytest.mark.parametrize("wanted", ["80-virtual", "all-major"])
def test_ptx_without_the_dependency_wait_is_refused(tmp_path, wanted):
    result = configure(tmp_path, wanted, CUDA_13, "")
    assert result.returncode and "no PTX older than 90" in " ".join(result.stderr.split())


def test_every_file_of_kernels_is_loaded_at_the_start(build_dir):
    """One that is not would hold up the first request that needs it."""
    if not (build_dir / "CMakeFiles/latens_cuda.dir").exists():
        pytest.skip("needs a build with CUDA")
    sections = subprocess.check_output(["size", "-A", build_dir / "latens"], text=True).split()
    files = list((MODULE.parents[1] / "src").rglob("*.cu"))
    assert int(sections[sections.index("lt_kernel_files") + 1]) == 8 * len(files)
