"""What `make install`, `make package` and `make wheel` deliver, used from an empty folder. All three are
made of the objects that the build has already."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import toy_model

ROOT = Path(__file__).parents[2]
MOST_BYTES = 50e6


def run(*command, **options):
    environment = {k: v for k, v in os.environ.items() if k not in ("LATENS_LIBRARY", "PYTHONPATH")}
    result = subprocess.run(
        command, capture_output=True, text=True, env=environment | options.pop("env", {}), **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*"))


@pytest.fixture
def check_program(build_dir, toy_checkpoint, tmp_path):
    """It must answer as the built one does, on two ranks if the build can."""
    job = ["run", toy_checkpoint, "The fox", "--max-tokens", "8", "--temperature", "0", *toy_model.FLAGS]
    ranks = ["-tp", "2"] if (build_dir / "liblatens_mpi.so").exists() else []
    (empty := tmp_path / "empty").mkdir()

    def check(program):
        assert run(program, *job, *ranks, cwd=empty) == run(build_dir / "latens", *job)

    return check


def test_install(build_dir, toy_checkpoint, tmp_path):
    prefix, examples = tmp_path / "prefix", tmp_path / "examples"
    run("cmake", "--install", build_dir, "--prefix", prefix)
    assert size_of(prefix) < MOST_BYTES
    (shared,), headers = prefix.glob("lib*/liblatens.so"), sorted(prefix.glob("include/latens/*.h"))
    declared = set(re.findall(r"\b(latens_\w+)\(", "".join(header.read_text() for header in headers)))
    for kind, library in [("--dynamic", shared), ("--extern-only", shared.with_suffix(".a"))]:
        assert (
            set(re.findall(r"^\w+ \w (\S+)", run("nm", "--defined-only", kind, library), re.MULTILINE))
            == declared
        )
    run(
        "c++",
        "-fsyntax-only",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        f"-I{prefix}/include",
        "-xc++",
        *headers,
    )

    run(
        "cmake",
        "-S",
        ROOT / "examples",
        "-B",
        examples,
        "-G",
        "Ninja",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        "-DCMAKE_C_FLAGS=-Wall -Werror",
    )
    run("cmake", "--build", examples)
    job = ["run", toy_checkpoint, "The fox", "--raw", "--max-tokens", "32", "--temperature", "0"]
    assert run(examples / "generate", toy_checkpoint, "The fox") == run(prefix / "bin/latens", *job)
    hits = run(examples / "prefix_cache", "You are helpful. Hi!", "You are helpful. Bye!").splitlines()
    assert hits[1] == "17 of 21 tokens cached; pages 0 1 3; copy page 2 to 3"

    flags = run(
        "pkg-config",
        "--cflags",
        "--libs",
        "--static",
        "latens",
        env={"PKG_CONFIG_PATH": f"{shared.parent}/pkgconfig"},
    )
    run(
        "cc",
        ROOT / "examples/attention.c",
        "-o",
        tmp_path / "static",
        *flags.replace("-llatens", "-l:liblatens.a").split(),
    )
    # (10 + 20e + 40e^2) / (1 + e + e^2), and the logarithm of that denominator.
    assert run(examples / "attention") == run(tmp_path / "static") == "output 32.405, LSE 2.408\n"


def test_deb(build_dir, tmp_path, check_program):
    run("cpack", "--config", build_dir / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("latens_*.deb")
    assert "mpi" not in run("dpkg-deb", "--field", package, "Depends")
    assert "openmpi-bin" in run("dpkg-deb", "--field", package, "Recommends")
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    assert size_of(tmp_path / "root") < MOST_BYTES
    check_program(tmp_path / "root/usr/bin/latens")


def test_wheel(build_dir, toy_checkpoint, tmp_path, check_program):
    pip, venv = [sys.executable, "-m", "pip"], tmp_path / "venv"
    finished = f"--config-settings=cmake.define.LATENS_FINISHED_BUILD={build_dir}"
    run(*pip, "wheel", "--no-index", "--no-build-isolation", finished, "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("latens-*-py3-none-*.whl")
    assert "latens/py.typed" in zipfile.ZipFile(wheel).namelist()
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", "--no-index", wheel)
    assert size_of(venv) < MOST_BYTES
    check_program(venv / "bin/latens")
    script = "import latens, sys; print(latens.LLM(sys.argv[1]).generate([0, 9])[0].outputs[0].finish_reason)"
    assert run(venv / "bin/python", "-c", script, toy_checkpoint, cwd=tmp_path / "empty") == "length\n"
