"""Runs llama.cpp and ik_llama.cpp through llama_driver.c, and finds their best settings."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import random_gguf
from harness import Json

HERE = Path(__file__).resolve().parent
FORMATS = {16: ("F16", "BF16"), 8: ("Q8_0",), 4: ("Q4_0",)}  # by bits


class Workload(NamedTuple):
    sequences: int
    depth: int  # tokens that each has in the cache
    tokens: int  # of each, in a step
    steps: int


def compile_program(source: str, output: Path, *flags: str) -> Path:
    if subprocess.run(["cc", "-O2", HERE / source, "-o", output, *flags], check=False).returncode:
        raise SystemExit(f"{source} did not compile")
    return output


def folder_with(root: Path, name: str) -> Path:
    for path in sorted(root.rglob(name)):
        return path.resolve().parent
    raise SystemExit(f"there is no {name} under {root}; give an installation or a built source tree")


class Peer:
    """`root` holds its headers and its shared libraries. Models and chosen settings are kept in `work`."""

    def __init__(self, name: str, root: Path, work: Path, config: Json, threads: int) -> None:
        self.name, self.work, self.config, self.threads = name, work, config, threads
        self.is_ik = name == "ik_llama.cpp"
        library = folder_with(root, "libllama.so")
        flags = [f"-I{folder_with(root, header)}" for header in ("llama.h", "ggml.h")]
        flags += [f"-L{library}", f"-Wl,-rpath,{library}", "-lllama", *["-DIK_LLAMA"] * self.is_ik]
        flags.append("-Wno-deprecated-declarations")  # llama_decode is the call that both peers have
        self.driver = compile_program("llama_driver.c", work / f"{name}-driver", *flags)

    def model(self, format_name: str) -> Path:
        path = self.work / f"{format_name}.gguf"
        if not path.exists():
            random_gguf.write(path, self.config, format_name)
        return path

    def run(self, workload: Workload, settings: Json) -> Json:
        numbers = [
            self.threads,
            settings["flash_attention"],
            settings["ubatch"],
            settings["repack"],
            not settings["huge_pages"],
            *workload,
        ]
        command = [str(self.driver), str(self.model(settings["format"])), *(str(int(n)) for n in numbers)]
        # Latens keeps dummy weights in huge pages. A peer gets them from malloc, if it does not map its file.
        environment = os.environ | {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb={settings['huge_pages']:d}"}
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode:
            raise SystemExit(f"{self.name} failed with {settings}:\n{result.stderr[-1000:]}")
        measured: Json = json.loads(result.stdout.splitlines()[-1])
        return measured

    def choices(self, workload: Workload, bits: int) -> dict[str, tuple[Any, ...]]:
        """The likeliest value of each setting comes first. llama.cpp repacks only where that helps."""
        if workload.depth:  # the other settings concern the weights, whose work a context does not change
            best = self.trials(workload._replace(depth=0), bits)[0]["settings"]
            return {name: (value,) for name, value in best.items()} | {"flash_attention": (True, False)}
        return {
            "flash_attention": (True, False),
            "format": FORMATS[bits],
            "repack": (True, False) if self.is_ik else (True,),
            "huge_pages": (True, False),
            "ubatch": (512, 256) if workload.tokens > 256 else (512,),
        }

    def search(self, workload: Workload, bits: int) -> list[Json]:
        """Changes one setting at a time, and keeps what is faster. Returns the trials, fastest first."""
        choices = self.choices(workload, bits)
        usual = {name: values[0] for name, values in choices.items()}
        trials = [{"settings": usual, **self.run(workload, usual)}]
        for name, values in choices.items():
            for value in values[1:]:
                settings = {**trials[0]["settings"], name: value}
                trials.append({"settings": settings, **self.run(workload, settings)})
                trials.sort(key=lambda trial: -trial["tokens_per_second"])
        return trials

    def trials(self, workload: Workload, bits: int) -> list[Json]:
        """Those of `search`, which runs only once for a work folder."""
        path = self.work / f"{self.name}-{self.threads}-{bits}-{'-'.join(map(str, workload[:3]))}.json"
        if not path.exists():
            path.write_text(json.dumps(self.search(workload, bits)))
        trials: list[Json] = json.loads(path.read_text())
        return trials
