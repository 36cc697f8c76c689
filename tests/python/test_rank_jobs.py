"""Starting, planning and stopping a job of several ranks."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from parity import load_cases
from serving import MPI_ENVIRONMENT, MPIRUN, PATIENCE, Server, wait_for


def latens(build_dir, *arguments, launcher=()):
    command = [*launcher, build_dir / "latens", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=os.environ | MPI_ENVIRONMENT
    )


def children(pid):
    return [
        int(word)
        for file in Path(f"/proc/{pid}/task").glob("*/children")
        for word in file.read_text().split()
    ]


def status(pid):
    """The fields of /proc/PID/stat from the state on, or None once the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == "Z" else fields


def job_of(server):
    """The process ids of mpirun, and of the ranks in order."""
    (mpirun,) = children(server.process.pid)
    ranks = children(mpirun)
    number = {p: Path(f"/proc/{p}/environ").read_text().split("OMPI_COMM_WORLD_RANK=")[1][0] for p in ranks}
    return mpirun, sorted(ranks, key=number.get)


def endless_request(server):
    connection = server.send("/v1/completions", prompt="a", max_tokens=4000, ignore_eos=True)
    server.wait_for_metric("vllm:num_requests_running", 1)
    return connection


@pytest.mark.parametrize(
    "name, flags, rule",
    [
        ("deepseek_v3", "-tp 4 -dcp 3", "must divide --tensor-parallel-size 4"),
        ("deepseek_v3", "-dcp 2", "must divide --tensor-parallel-size 1"),
        ("deepseek_v3", "-tp 2 -dcp 2 --cp-kv-cache-interleave-size 3", "must divide --block-size"),
        (
            "deepseek_v3",
            "-tp 2 -dcp 2 --cp-kv-cache-interleave-size 32 --block-size 16",
            "must divide --block-size",
        ),
        ("deepseek_v3", "-pp 4", "above the model's 3 layers"),
        ("deepseek_v3", "-tp 17 -ep", "a routed expert for each of the 17"),
        ("deepseek_v3", "-dp 9 -tp 2 -ep", "a routed expert for each of the 18"),
        ("deepseek_v3", "-dp 16 --data-parallel-size-local 8", "under mpirun or srun"),
        ("llama", "-tp 2 -dcp 2", "2 KV heads"),
        ("llama", "-tp 2 -ep", "the model has 0"),
        ("llama", "-tp 2 --max-model-len 9000", "above the model's limit"),
    ],
)
def test_an_impossible_layout_is_refused_in_one_line(build_dir, oracle, name, flags, rule):
    for command in (["serve", "--port", "0"], ["plan"]):
        result = latens(build_dir, *command, oracle / name, "--device", "cpu", *flags.split())
        assert result.returncode == 1
        (line,) = result.stderr.splitlines()
        assert rule in line


def test_a_launcher_must_start_as_many_ranks_as_the_flags_ask_for(build_dir, oracle):
    for flags, complaint in [(["-tp", 4], "start it with mpirun -n 4"), ([], "so that their product is")]:
        result = latens(build_dir, "run", oracle / "llama", "a", *flags, launcher=[*MPIRUN, "-n", "2"])
        assert result.returncode and complaint in result.stderr


@pytest.mark.parametrize(
    "name, flags, complaint",
    [
        (None, [], "rank 1: "),
        ("llama", ["--dtype", "float32"], "ranks 0 and 1 differ"),
        ("llama", ["--max-logprobs", 30], "ranks 0 and 1 differ"),
    ],
)
def test_a_rank_that_cannot_start_stops_all(build_dir, oracle, tmp_path, name, flags, complaint):
    model, common = oracle / name if name else tmp_path / "missing", ["a", "-tp", 2, "--device", "cpu"]
    second = [":", "-n", 1, build_dir / "latens", "run", model, *common, *flags]
    result = latens(build_dir, "run", oracle / "llama", *common, *second, launcher=[*MPIRUN, "-n", "1"])
    assert result.returncode and complaint in result.stderr


def test_the_tokens_that_fit_grow_with_the_context_ranks(build_dir, data_dir, tmp_path):
    shutil.copy(data_dir / "configs" / "DeepSeek-V3.2.json", tmp_path / "config.json")

    def plan(*flags):
        output = ["--output-json", tmp_path / "plan.json"]
        assert latens(build_dir, "plan", tmp_path, *flags, *output).returncode == 0
        return json.loads((tmp_path / "plan.json").read_text())

    plans = {d: plan("--device-memory", 140, "-tp", 8, "-dcp", d) for d in (1, 2, 4, 8)}
    for ranks, found in plans.items():
        assert found["cache_tokens"] == pytest.approx(ranks * plans[1]["cache_tokens"], rel=0.05)
    whole = plan("--device-memory", 1000)["weight_bytes"]
    for layout in (["-tp", 8], ["-tp", 8, "-ep"], ["-tp", 2, "-pp", 4]):
        assert plan("--device-memory", 140, *layout)["weight_bytes"] == pytest.approx(whole / 8, rel=0.15)


def test_run_prints_the_same_answer(build_dir, oracle):
    command = [
        "run",
        oracle / "deepseek_v3",
        "Hi",
        "--dtype",
        "float32",
        "--temperature",
        0,
        "--max-tokens",
        9,
    ]
    alone, shared = latens(build_dir, *command), latens(build_dir, *command, "-tp", 2, "--device", "cpu")
    assert shared.returncode == 0 and shared.stdout == alone.stdout != ""


@pytest.fixture
def job(build_dir, oracle, request):
    flags = ["-tp", 2, "-pp", 2, "--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "64M"]
    flags += getattr(request, "param", [])
    deaf = {"OMPI_MCA_ess_base_forward_signals": "none"}  # some builds of mpirun pass no signal on
    server = Server(build_dir, oracle / "qwen2", *flags, env=deaf)
    mpirun, ranks = job_of(server)
    yield server, mpirun, ranks
    server.close()
    wait_for(lambda: not any(map(status, [mpirun, *ranks])), "every process to end")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_and_stops_all_ranks(job, number):
    server, mpirun, _ = job
    with server.send("/v1/completions", prompt="a", max_tokens=100, ignore_eos=True) as connection:
        wait_for(lambda: server.metric("vllm:prompt_tokens_total"), "the request to start")
        server.process.send_signal(number)
        if number == signal.SIGINT:  # a terminal sends it to both
            os.kill(mpirun, number)
        assert b'"completion_tokens":100' in connection.makefile("rb").read()
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("victim", [1, 2])
def test_a_rank_that_dies_fails_open_requests_and_the_job(job, victim):
    server, _, ranks = job
    with endless_request(server) as connection:
        os.kill(ranks[victim], signal.SIGKILL)
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 5") and b'"error"' in reply
    assert server.process.wait(10) != 0
    assert "a rank died of signal 9" in server.log()


impatient = pytest.mark.parametrize("job", [["--rank-timeout", 1]], indirect=True, ids=["1s"])


@impatient
def test_a_stopped_rank_fails_open_requests_and_the_job(job):
    server, _, ranks = job
    for pid in ranks:  # a pause of the whole job is no silence
        os.kill(pid, signal.SIGSTOP)
    time.sleep(1.5)
    for pid in ranks:
        os.kill(pid, signal.SIGCONT)
    with endless_request(server) as connection:
        os.kill(ranks[3], signal.SIGSTOP)
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 5") and b"rank 3 has shown no sign of life for 1 s" in reply
    assert server.process.wait(20) != 0


@impatient
@pytest.mark.parametrize("victim, terminate", [(0, False), (2, False), (2, True)])
def test_a_stopped_rank_ends_an_idle_job(job, victim, terminate):
    server, _, ranks = job
    os.kill(ranks[victim], signal.SIGSTOP)
    if terminate:
        server.process.terminate()
    assert server.process.wait(20) != 0
    assert terminate or f"rank {victim} has shown no sign of life" in server.log()


@pytest.mark.parametrize("victim", ["latens", "mpirun", "rank 0"])
def test_no_process_outlives_the_job(job, victim):
    server, mpirun, ranks = job
    os.kill({"latens": server.process.pid, "mpirun": mpirun, "rank 0": ranks[0]}[victim], signal.SIGKILL)
    assert server.process.wait(10) != 0


def test_idle_ranks_sleep(job):
    """Counts processor time, which other work on the machine does not add to. Spinning would take it all."""
    server, _, ranks = job
    server.complete("a", max_tokens=2)

    def seconds():
        return sum(int(status(pid)[11]) + int(status(pid)[12]) for pid in ranks) / os.sysconf("SC_CLK_TCK")

    before = seconds()
    time.sleep(1)
    assert seconds() - before < 0.2


@pytest.fixture
def two_machines():
    """Two network namespaces that a virtual cable joins."""
    names = [f"latens{os.getpid()}{end}" for end in "ab"]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for i, name in enumerate(names):
        steps += [f"-n {name} address add 192.0.2.{i + 1}/24 dev cable"]
        steps += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    try:
        if any(subprocess.run(["ip", *step.split()], capture_output=True).returncode for step in steps):
            pytest.skip("cannot make network namespaces")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_machines(build_dir, oracle, tmp_path, two_machines):
    """mpirun reaches the second machine through a stand-in for ssh, which gives it a host name of its own."""
    first, second = two_machines
    ssh = tmp_path / "reach"
    ssh.write_text(
        f'#!/bin/sh\nshift\nexec ip netns exec {second} unshare --uts sh -c "hostname second; $*"\n'
    )
    ssh.chmod(0o755)
    launcher = [
        "ip",
        "netns",
        "exec",
        first,
        *MPIRUN[:-1],
        ssh,
        "--host",
        "192.0.2.1:2,192.0.2.2:2",
        "-n",
        "4",
    ]
    launcher += ["--mca", "btl", "self,vader,tcp", "--mca", "btl_tcp_if_include", "cable"]
    case = load_cases(oracle / "kimi_linear")["chat"]
    command = ["run", oracle / "kimi_linear", case["messages"][1]["content"], "--device", "cpu"]
    command += ["--dtype", "float32", "--temperature", 0, "--max-tokens", 12, "--threads", 1]
    result = latens(build_dir, *command, "-tp", 4, "-dcp", 4, launcher=launcher)
    assert result.returncode == 0, result.stderr
    assert result.stdout == latens(build_dir, *command).stdout
    counter = ["ip", "netns", "exec", second, "cat", "/sys/class/net/cable/statistics/rx_bytes"]
    assert int(subprocess.check_output(counter)) > 1 << 20


def test_data_parallel_engines_share_out_only_the_experts(build_dir, data_dir, tmp_path):
    shutil.copy(data_dir / "configs" / "DeepSeek-V3.2.json", tmp_path / "config.json")

    def plan(*flags):
        output = ["--device-memory", 140, "--output-json", tmp_path / "plan.json"]
        assert latens(build_dir, "plan", tmp_path, *flags, *output).returncode == 0
        return json.loads((tmp_path / "plan.json").read_text())

    for flags in (["-dp", 8, "--enable-expert-parallel"], ["--data-parallel-size", 8, "-dpl", 8]):
        found = plan(*flags)
        experts = 58 * 256 * 3 * 7168 * 2048
        assert found["weight_bytes"] == pytest.approx(found["model_weight_bytes"] - experts * 7 / 8, rel=0.01)
