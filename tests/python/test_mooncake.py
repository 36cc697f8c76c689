"""Mooncake Store as the pool's store."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net"]


def test_servers_share_a_real_master(request, build_dir, oracle):
    pytest.importorskip("mooncake.store")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs user and network namespaces")
    cases = Path(__file__).with_name("mooncake_cases.py")
    command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", cases, "--build-dir", build_dir]
    command += ["--exhaustive"] * request.config.getoption("--exhaustive")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "flag, value, file, complaint",
    [
        ("--kv-pool", "mooncake://127.0.0.1:1", {}, "WITH_STORE_C_SHARED"),
        ("--kv-pool", "mooncake://127.0.0.1:1?lent=1G", {}, "options are lend,"),
        ("--kv-pool", "mooncake://127.0.0.1:1?lend=much", {}, "such as lend=100G"),
        ("--kv-transfer-config", None, {}, "'master_server_address'"),
        (
            "--kv-transfer-config",
            None,
            {"master_server_address": "127.0.0.1:1", "tenant_id": "a"},
            "'tenant_id'",
        ),
    ],
)
def test_a_store_that_cannot_work_is_refused(
    build_dir, toy_checkpoint, tmp_path, flag, value, file, complaint
):
    if complaint == "WITH_STORE_C_SHARED" and "LD_LIBRARY_PATH" in os.environ:
        pytest.skip("the library may be installed")
    (tmp_path / "mooncake.json").write_text(json.dumps(file))
    value = value or json.dumps({"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"})
    command = [build_dir / "latens", "run", toy_checkpoint, "a", "--device", "cpu", flag, value]
    env = os.environ | {"MOONCAKE_CONFIG_PATH": str(tmp_path / "mooncake.json")}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 1 and complaint in result.stderr
