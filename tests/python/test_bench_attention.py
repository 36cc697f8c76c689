"""`latens bench attention` reads its table and reports every row. No time is judged."""

import json
import subprocess

import pytest

HEADER = "suite\theads\tbatch\ts_q\tcontext\tattended\tpeer\tpeer_us\n"
SPARSE_HEADER = "suite\theads\tbatch\ts_q\tcontext\tattended\tranks\tlists\tpeer_us\tpeer_planner_us\n"


def bench(build_dir, folder, table):
    (folder / "shapes.tsv").write_bytes(table.encode())
    command = [
        build_dir / "latens",
        "bench",
        "attention",
        "--shapes",
        folder / "shapes.tsv",
        "--device",
        "cpu",
    ]
    command += ["--num-iters", "1", "--output-json", folder / "result.json"]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_table_as_a_spreadsheet_saves_it(build_dir, tmp_path):
    rows = [
        "dense-decode\t4\t2\t2\tragged\tall\tPeer\t25.5",
        "",
        '"dense-prefill"\t2\t2\t70\t70\tpaged\t\t-',
    ]
    result = bench(build_dir, tmp_path, "\ufeff" + (HEADER + "\n".join(rows)).replace("\n", "\r\n"))
    assert result.returncode == 0, result.stderr
    timed = json.loads((tmp_path / "result.json").read_text())["rows"]
    assert [(r["suite"], r["context"], r["paged"], r["recorded_us"]) for r in timed] == [
        ("dense-decode", 0, False, 25.5),
        ("dense-prefill", 70, True, 0),
    ]


def test_sparse_rows_and_one_rank_of_several(build_dir, tmp_path):
    rows = [
        "sparse-decode\t4\t2\t2\tpool\t100\t-\t-\t18.5\t24.4",
        "sparse-mixed\t4\t9\t1\t301\t100\t4\tcompacted\t9\t1.5",
        "sparse-prefill\t4\t1\t9\t301\t301\t3\tmasked\t7\t-",
    ]
    result = bench(build_dir, tmp_path, SPARSE_HEADER + "\n".join(rows))
    assert result.returncode == 0, result.stderr
    timed = json.loads((tmp_path / "result.json").read_text())["rows"]
    assert [(r["context"], r["top_k"], r["ranks"], r["masked"], r["planner_us"]) for r in timed] == [
        (0, 100, 1, False, 4),
        (301, 100, 4, False, 1.5),
        (301, 301, 3, True, 0),
    ]


@pytest.mark.parametrize(
    "table, message",
    [
        ("suite,heads\n", "line 1: the header has no column 'suite'"),
        (HEADER, "no shape"),
        (HEADER + "dense-decode\t16\t1\t9\t8\n", "line 2: s_q must be a whole number from 1 to 8"),
        (HEADER + "dense-decode\tmany\t1\t1\t8\n", "line 2: heads"),
        (HEADER + "decode\t16\t1\t1\t8\n", "line 2: suite"),
        (HEADER + "sparse-mixed\t16\t1\t1\t8\t9\n", "line 2: attended must be a whole number from 1 to 8"),
        (SPARSE_HEADER + "sparse-mixed\t16\t1\t1\t8\t8\t2\tpacked\n", "line 2: lists"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(build_dir, tmp_path, table, message):
    result = bench(build_dir, tmp_path, table)
    assert result.returncode == 1 and message in result.stderr
