"""Servers that share a real Mooncake master. test_mooncake.py runs these in a network namespace of their own,
since Mooncake's clients listen on every address."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from parity import check, drafting, load_cases
from serving import PATIENCE, wait_for

HERE, THERE, PORT = "192.0.2.1", "192.0.2.2", 50051
MASTER = f"{HERE}:{PORT}"
LENDER = f"""
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
print(store.setup("{HERE}", "P2PHANDSHAKE", 64 << 20, 16 << 20, "tcp", "", "{MASTER}"), flush=True)
sys.stdin.read()
"""


@contextmanager
def running(*command):
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def master(client_seconds=3):
    def answers():
        with socket.socket() as probe:
            return probe.connect_ex((HERE, PORT)) == 0

    program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
    flags = [f"--rpc_address={HERE}", "--metrics_host=127.0.0.1", f"--client_ttl={client_seconds}"]
    with running(program, *flags) as process:
        wait_for(answers, "the master")
        yield process


@contextmanager
def lender():
    with running(sys.executable, "-c", LENDER) as process:
        assert process.stdout.readline() == b"0\n"
        yield process


@pytest.fixture(scope="module", autouse=True)
def elsewhere(build_dir):
    """Makes a second network namespace, joined to this one. Gives the words that run a command there."""
    assert [name for _, name in socket.if_nameindex() if name != "lo" and not name.endswith("0")] == []
    library = Path(sysconfig.get_config_var("LIBDIR")) / sysconfig.get_config_var("INSTSONAME")
    os.environ["FORWARD_LIBPYTHON"] = str(library)
    os.environ["PYTHONPATH"] = f"{Path(__file__).parent}:{sysconfig.get_path('purelib')}"
    os.environ["LD_LIBRARY_PATH"] = f"{os.environ.get('LD_LIBRARY_PATH', build_dir)}:{build_dir / 'tests'}"
    with running("unshare", "--net", "sh", "-c", "echo; exec cat") as holder:
        holder.stdout.readline()
        enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        subprocess.run(f"ip link add near type veth peer name far netns {holder.pid}".split(), check=True)
        for words, link, address in (([], "near", HERE), (enter, "far", THERE)):
            script = f"link set lo up\naddress add {address}/24 dev {link}\nlink set {link} up\n"
            subprocess.run([*words, "ip", "-batch", "-"], input=script, text=True, check=True)
        yield enter


def forget(server):
    server.settle_pool()
    server.http.post("/reset_prefix_cache").raise_for_status()


@pytest.mark.parametrize(
    "name, first, second",
    [("hybrid-mtp", "", "-tp 2 -dcp 2"), ("sparse-mtp", "-tp 2 -dcp 2", "-pp 2"), ("dense-mtp", "-pp 2", "")],
)
def test_two_namespaces_hit_as_through_a_folder(request, serve, oracle, elsewhere, name, first, second):
    """The hits are those of test_another_server_goes_on_where_one_stopped. The first server lends."""
    if name != "hybrid-mtp" and not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    case, lost = load_cases(oracle / name)["len300"], int("hybrid" not in name)
    flags = ["--threads", 1, *drafting("mtp"), "--kv-pool"]
    far = [f"mooncake://{MASTER}?lend=0", "--host", THERE, *second.split()]
    with master(), serve(oracle / name, *flags, f"mooncake://{MASTER}?lend=64M", *first.split()) as writer:
        assert check(writer, case, count=10) == 0
        writer.settle_pool()
        with serve(oracle / name, *flags, *far, launcher=elsewhere) as reader:
            assert check(reader, case, count=10) == 299 - lost
            forget(reader)
            assert check(reader, case, given=14) == 309 - lost
            assert reader.metric("latens:kv_pool_store_failures_total") == 0


@pytest.mark.parametrize("victim", ["master", "lender"])
@pytest.mark.parametrize("blow", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_a_lost_peer_costs_one_timeout(request, serve, oracle, tmp_path, monkeypatch, victim, blow):
    """The store is named as for vLLM's connector."""
    if (victim, blow) != ("lender", signal.SIGSTOP) and not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    settings = {"master_server_address": MASTER, "protocol": "tcp", "global_segment_size": "0 GB"}
    (tmp_path / "mooncake.json").write_text(json.dumps(settings))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    connector = json.dumps({"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"})
    flags = ["--kv-transfer-config", connector, "--kv-pool-timeout", 2, "--threads", 1]
    case = load_cases(oracle / "kimi_linear")["len70"]

    def hit():
        cached = check(server, case, count=2)
        forget(server)
        return cached

    def slow_requests():
        name = "vllm:request_queue_time_seconds_bucket"
        return server.metric(name, le="+Inf") - server.metric(name, le="1.5")

    with master() as first, lender() as second, serve(oracle / "kimi_linear", *flags) as server:
        wait_for(lambda: hit() == 69, "a hit")
        before, lost = slow_requests(), first if victim == "master" else second
        lost.send_signal(blow)
        assert [hit(), hit(), hit()] == [0, 0, 0] and slow_requests() - before <= 1
        if blow == signal.SIGSTOP:
            lost.send_signal(signal.SIGCONT)
            wait_for(lambda: hit() == 69, "a hit")
        else:
            lost.wait(PATIENCE)
            with (master if victim == "master" else lender)():
                wait_for(lambda: hit() == 69, "a hit")


def is_back(server):
    return "pool is back" in server.log().rpartition("pool has failed")[2]


class TwoPrompts:
    """Each fills both host blocks, so the checked one takes those of the other's abandoned load."""

    FLAGS = ("--kv-pool", f"mooncake://{MASTER}?lend=0", "--kv-pool-timeout", 0.5)
    FLAGS += ("--kv-offloading-size", 0.004, "--threads", 1)

    def __init__(self, server, model):
        self.server, self.case = server, load_cases(model)["len300"]

    def checked_hit(self):
        cached = check(self.server, self.case, count=1)
        forget(self.server)
        return cached

    def other_hit(self):
        self.checked_hit()
        reply = self.server.complete([5 + i * i % 97 for i in range(300)], max_tokens=1)
        forget(self.server)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def abandon_a_load(self, peer):
        wait_for(lambda: self.other_hit() == 299, "a hit in the store")
        self.checked_hit()
        peer.send_signal(signal.SIGSTOP)
        assert self.other_hit() == 0
        wait_for(lambda: self.checked_hit() == 299, "a hit in host memory")


def test_a_lender_that_wakes_late_spoils_no_host_block(serve, oracle):
    """There are more rounds than spare blocks. The probe's read queues behind the abandoned one."""
    model = oracle / "deepseek_v3"
    with master(600), lender() as peer, serve(model, *TwoPrompts.FLAGS) as server:
        prompts = TwoPrompts(server, model)
        for _ in range(5):
            prompts.abandon_a_load(peer)
            peer.send_signal(signal.SIGCONT)
            wait_for(lambda: is_back(server), "the probe")
            assert prompts.checked_hit() == 299


def test_probes_of_a_frozen_lender_do_not_pile_up(serve, oracle):
    """Each read that Mooncake waits for keeps a thread running: the load's, and one probe's."""

    def running_threads():
        time.sleep(0.05)
        stats = Path(f"/proc/{server.process.pid}/task").glob("*/stat")
        return {stat for stat in stats if ") R " in stat.read_text()}

    model = oracle / "deepseek_v3"
    with master(), lender() as peer, serve(model, *TwoPrompts.FLAGS) as server:
        TwoPrompts(server, model).abandon_a_load(peer)
        wait_for(lambda: is_back(server), "the master to drop the lender")
        polling = set.intersection(*(running_threads() for _ in range(4)))
        peer.send_signal(signal.SIGCONT)
        assert len(polling) <= 3


def test_a_transfer_that_mooncake_gave_up_on_spoils_no_host_block(request, serve, oracle):
    """Mooncake waits for a minute, and its connection is made to outlast that. The second abandoned load
    brings the first one's block back into use."""
    if not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    model = oracle / "deepseek_v3"
    env = {"MC_TCP_STATUS_TIMEOUT_SEC": "600", "MC_TCP_PROGRESS_TIMEOUT_SEC": "600"}
    with master(30), lender() as first, serve(model, *TwoPrompts.FLAGS, env=env) as server:
        prompts = TwoPrompts(server, model)
        prompts.abandon_a_load(first)
        time.sleep(70)
        with lender() as second:
            prompts.abandon_a_load(second)
            first.send_signal(signal.SIGCONT)
            second.send_signal(signal.SIGCONT)
            time.sleep(8)  # nothing tells when the late answer comes
            assert prompts.checked_hit() == 299
