"""Plants faults in the CPU's fast paths, one at a time, and checks that a bf16 or FP8 test catches each.

    planted_faults.py FOLDER [-- CMAKE_ARGUMENT...]

FOLDER gets a copy of the sources, and a program for each fault. Every test must first pass without one.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Fault(NamedTuple):
    name: str
    file: str  # under src/
    right: str  # occurs once there
    wrong: str
    test: str


def blocks(model, cache="auto"):
    return f"test_layerwise.py::test_every_block_and_choice[cpu-{model}-{cache}]"


DRAFTS_AND_POOL = "test_layerwise.py::test_drafts_and_a_restore"
FAULTS = [
    Fault("absorbed attention's scale 5% high", "attention/attention.c",
          ".scale = layer->scale,", ".scale = layer->scale * 1.05f,", blocks("deepseek_v3")),
    Fault("expanded attention's scale 5% high", "attention/latent.c",
          ".scale = layer->scale,", ".scale = layer->scale * 1.05f,", blocks("deepseek_v3")),
    Fault("sparse attention's scale 5% high", "attention/sparse.c",
          "{all.shape, scale,", "{all.shape, scale * 1.05f,", blocks("deepseek_v32")),
    Fault("the experts' top-k weights 5% high", "model/blocks/feed_forward.c",
          "b->router = spec->router;", "b->router = spec->router; b->router.scale *= 1.05f;",
          blocks("deepseek_v32-fp8")),
    Fault("one stale row after a restore", "pool/copier.c",
          "/ per_row) - row};", "/ per_row) - row - (copy->restores && copy->start + copy->count == 256)};",
          DRAFTS_AND_POOL),
    Fault("top-k short by 4 of 64", "kernels/cpu/indexer.c",
          "double wanted = args->k;", "double wanted = args->k - 4 * (seen > args->k);",
          blocks("deepseek_v32", "fp8_ds_mla")),
    Fault("the indexer drops a head", "kernels/cpu/indexer.c",
          "head < args->heads; head++) {", "head < args->heads - 1; head++) {", blocks("deepseek_v32")),
    Fault("a draft token attends from one position back", "kernels/ref/drafting.c",
          "lt_prepare_token(args, &sequence, s, i);",
          "lt_prepare_token(args, &sequence, s, i),"
          " args->to.own_visible[sequence.first_token + i].end -= i && sequence.draft_tokens;",
          DRAFTS_AND_POOL),
    Fault("FP8 rows' scales 5% high", "kernels/cpu/slots.c",
          ": *stored_scale(cache, slot, i);", ": *stored_scale(cache, slot, i) * 1.05f;",
          blocks("deepseek_v3", "fp8")),
    Fault("a decode reads its neighbour's FP8 block scale", "kernels/cpu/multiply.c",
          "scales[row][column / LT_BLOCK]", "scales[row][column / LT_BLOCK & ~1]",
          blocks("deepseek_v32-fp8")),
    Fault("int4 activations' scale 5% high", "kernels/cpu/rounding.c",
          "row[columns] = scale[0];", "row[columns] = scale[0] * 1.05f;", blocks("kimi_k25")),
    Fault("KDA decays 5% too fast", "kernels/cpu/kda.c",
          "float rate = expf(", "float rate = 1.05f * expf(", blocks("kimi_linear")),
]  # fmt: skip


def build(folder, cmake_arguments):
    """FOLDER/0/latens has no fault, and FOLDER/N/latens has the Nth."""
    source = folder / "source"
    for part in "src", "include", "cmake":
        shutil.copytree(ROOT / part, source / part, dirs_exist_ok=True)
    shutil.copy2(ROOT / "CMakeLists.txt", source)
    configure = ["cmake", "-S", source, "-B", source / "build", "-G", "Ninja", "-DLATENS_TESTS=OFF"]
    subprocess.run([*configure, *cmake_arguments], check=True, stdout=subprocess.DEVNULL)

    def make(number):
        subprocess.run(["ninja", "-C", source / "build", "--quiet", "latens_program"], check=True)
        (folder / str(number)).mkdir(exist_ok=True)
        shutil.copy(source / "build/latens", folder / str(number))

    make(0)
    for number, fault in enumerate(FAULTS, 1):
        file = source / "src" / fault.file
        text = file.read_text()
        file.write_text(text.replace(fault.right, fault.wrong))
        try:
            make(number)
        finally:
            file.write_text(text)


def run_test(test, programs):
    """In a process of its own. Returns the lines in which it says what failed, or None if it passed."""
    import pytest

    reports = []

    class Listener:
        def pytest_runtest_logreport(self, report):
            reports.extend([report] * (report.when == "call"))

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    node = Path(__file__).with_name(test)
    pytest.main([str(node), "--build-dir", str(programs)], plugins=[Listener()])
    (report,) = reports
    assert not report.skipped, report.longrepr
    return report.longrepr.reprcrash.message.splitlines()[0] if report.failed else None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("cmake_arguments", nargs="*")
    options = parser.parse_intermixed_args()
    folder = options.folder.resolve()
    build(folder, ["-DLATENS_CUDA=OFF", *options.cmake_arguments])
    os.environ.setdefault("LATENS_TEST_CACHE", str(folder / "oracle"))
    import layerwise  # noqa: F401  (once, since it takes longer than a test)

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for test in sorted({fault.test for fault in FAULTS}):
            failure = pool.apply(run_test, (test, folder / "0"))
            assert not failure, f"{test} fails without a fault: {failure}"
        failures = []
        for number, fault in enumerate(FAULTS, 1):
            failures.append(pool.apply(run_test, (fault.test, folder / str(number))))
            print(f"{fault.name}: {failures[-1] or 'MISSED'}", flush=True)
    return not all(failures)


if __name__ == "__main__":
    sys.exit(main())
