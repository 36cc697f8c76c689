"""Runs llama.cpp and ik_llama.cpp through llama_driver.c, and finds their best settings."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import random_gguf
from harness import Json

HERE = Path(__file__).resolve().parent
FORMATS = {16: ("BF16", "F16"), 8: ("Q8_0",), 4: ("Q4_0",)}  # by bits
LOADING = ("format", "repack", "huge_pages", "merge", "mla")  # the settings that a loaded model depends on
ONLY_IK = ("merge", "mla", "attention_mib", "repack")  # llama.cpp repacks only where that helps


class Workload(NamedTuple):
    sequences: int
    depth: int  # tokens that each has in the cache
    tokens: int  # of each, in a step
    steps: int


class PeerFailed(SystemExit):
    pass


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
        self.log = work / f"{name}.log"
        self.process: subprocess.Popen[str] | None = None
        self.loaded: list[object] = []  # the process's LOADING settings

    def model(self, format_name: str) -> Path:
        path = self.work / f"{format_name}.gguf"
        if not path.exists():
            random_gguf.write(path, self.config, format_name)
        return path

    def close(self) -> None:
        if self.process:
            self.process.communicate()
        self.process = None

    def driver_for(self, settings: Json) -> subprocess.Popen[str]:
        """Loading takes longer than most runs, so the driver stays until the model has to change."""
        loading = [settings[name] for name in LOADING]
        if not self.process or loading != self.loaded:
            self.close()
            # Latens keeps dummy weights in huge pages. A peer that maps no file gets them from malloc.
            environment = os.environ | {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb={settings['huge_pages']:d}"}
            command, pipe = [self.driver, self.model(settings["format"])], subprocess.PIPE
            with self.log.open("w") as log:
                self.process = subprocess.Popen(
                    command, env=environment, stdin=pipe, stdout=pipe, stderr=log, text=True, errors="replace"
                )
            self.loaded = loading
        return self.process

    def run(self, workload: Workload, settings: Json) -> Json:
        driver = self.driver_for(settings)
        assert driver.stdin and driver.stdout
        numbers = (
            settings | workload._asdict() | {"threads": self.threads, "mmap": not settings["huge_pages"]}
        )
        del numbers["format"]
        print("", *(f"{name}={number:d}" for name, number in numbers.items()), file=driver.stdin, flush=True)
        for line in driver.stdout:
            if line.startswith('{"tokens_per_second"'):
                measured: Json = json.loads(line)
                return measured
        self.close()
        raise PeerFailed(f"{self.name} failed with {settings}; see {self.log}")

    def choices(self, workload: Workload, bits: int) -> dict[str, tuple[Any, ...]]:
        """The likeliest value of each setting comes first."""
        ubatches = (512, 256, 1024)[: 1 + (workload.tokens > 256) + (workload.tokens > 512)]
        weights = {"format": FORMATS[bits], "repack": (True, False), "huge_pages": (True, False)}
        weights |= {"merge": (False, True)}
        attention = {"bf16_cache": (False, True), "flash_attention": (True, False), "ubatch": ubatches}
        attention |= {"mla": (3, 2, 1), "attention_mib": (256, 0) if workload.tokens > 1 else (256,)}
        choices: dict[str, tuple[Any, ...]] = weights | attention
        if workload.depth and workload.tokens > 512:  # only its length tells an append from a prefill
            choices = self.settled(workload._replace(tokens=512), bits) | {"ubatch": ubatches[::-2]}
        elif workload.depth:  # a context does not change the work of the weights
            choices = self.settled(workload._replace(depth=0), bits) | attention
        else:  # and without one, the form of attention hardly counts
            choices |= {name: attention[name][:1] for name in ("mla", "attention_mib")}
        return {
            name: values if self.is_ik or name not in ONLY_IK else values[:1]
            for name, values in choices.items()
        }

    def settled(self, workload: Workload, bits: int) -> dict[str, tuple[Any, ...]]:
        return {name: (value,) for name, value in self.trials(workload, bits)[0]["settings"].items()}

    def search(self, workload: Workload, bits: int) -> list[Json]:
        """Changes one setting at a time, and keeps what is faster. Returns the trials, fastest first."""
        choices = self.choices(workload, bits)
        usual = {name: values[0] for name, values in choices.items()}
        trials = [{"settings": usual, **self.run(workload, usual)}]
        for name, values in choices.items():
            for value in values[1:]:
                settings = {**trials[0]["settings"], name: value}
                try:
                    trials.append({"settings": settings, **self.run(workload, settings)})
                except PeerFailed:  # ik_llama.cpp aborts on some combinations
                    trials.append({"settings": settings, "tokens_per_second": 0, "failed": True})
                trials.sort(key=lambda trial: -trial["tokens_per_second"])
        return trials

    def trials(self, workload: Workload, bits: int) -> list[Json]:
        """Those of `search`, which runs only once for a work folder."""
        path = self.work / f"{self.name}-{self.threads}-{bits}-{'-'.join(map(str, workload[:3]))}.json"
        if not path.exists():
            path.write_text(json.dumps(self.search(workload, bits)))
        trials: list[Json] = json.loads(path.read_text())
        return trials
