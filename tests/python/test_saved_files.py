"""A checkpoint as people really save it serves the same answers, and what is not one says what it is."""

import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest
import toy_model
from safetensors.numpy import save_file
from serving import Server, wait_for

NULL_FIELDS = {
    "config.json": ["rope_scaling", "head_dim", "quantization_config", "pad_token_id", "torch_dtype"],
    "generation_config.json": ["temperature", "top_k", "eos_token_id"],
    "tokenizer_config.json": ["pad_token", "added_tokens_decoder", "add_bos_token"],
    "model.safetensors.index.json": ["metadata"],
}


@pytest.fixture
def folder(tmp_path):
    """The toy model with a file of every kind: shards, their index, generation settings and a template."""
    made = toy_model.write_checkpoint(tmp_path / "model", template=None)
    (made / "model.safetensors").unlink()
    weights = toy_model.make_weights()
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(weights)}
    for file in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == file}, made / file)
    (made / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (made / "generation_config.json").write_text('{"repetition_penalty": 1.5, "bos_token_id": 0}')
    (made / "chat_template.jinja").write_text(toy_model.TEMPLATE)
    return made


def answer(build_dir, model, *flags):
    request = {"messages": [{"role": "user", "content": "naïve\n"}], "max_tokens": 20, "temperature": 0}
    with Server(build_dir, model, *toy_model.FLAGS, *flags) as server:
        reply = server.post("/v1/chat/completions", **request, model=server.name, return_token_ids=True)
    return reply["prompt_token_ids"], reply["choices"]


def rewrite_json(folder, change, **hooks):
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(change(path.name, json.loads(path.read_text(), **hooks)), indent="\t"))
    return folder


def with_keys_reversed(folder):
    return rewrite_json(folder, lambda _, data: data, object_pairs_hook=lambda pairs: dict(pairs[::-1]))


def with_nulls(folder):
    return rewrite_json(folder, lambda name, data: dict.fromkeys(NULL_FIELDS.get(name, [])) | data)


def from_windows(folder):
    """With byte-order marks and CRLF."""
    for path in [*with_nulls(folder).glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    return folder


def as_links(folder):
    """As in the Hub's cache: each file is a relative link to a name without an extension."""
    (folder.parent / "blobs").mkdir()
    for number, path in enumerate([*folder.iterdir()]):
        path.rename(folder.parent / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")
    (folder.parent / "link").symlink_to(folder)
    return f"{folder.parent}/link/"


def in_an_odd_path(folder):
    return folder.rename(folder.with_name('mes modèles [v2] *100%s "é"'))


def test_every_way_of_saving_gives_the_same_answer(build_dir, folder, tmp_path):
    expected = answer(build_dir, folder)
    for save in (with_keys_reversed, with_nulls, from_windows, as_links, in_an_odd_path):
        copy = shutil.copytree(folder, tmp_path / save.__name__ / "model")
        assert answer(build_dir, save(copy)) == expected, save.__name__
    template = tmp_path / "from_windows" / "model" / "chat_template.jinja"
    assert answer(build_dir, folder, "--chat-template", template) == expected


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", LFS, "Git LFS pointer"),
        ("model.safetensors", pickle.dumps({"weight": [0.0] * 9}, 2), "pickle"),
        ("model.safetensors", pickle.dumps({"weight": [0.0] * 9}, 4), "pickle"),
        ("pytorch_model.bin", b"PK\3\4" + bytes(60), "pickle"),
        ("model.safetensors", b"GGUF\3" + bytes(59), "GGUF"),
        ("model-Q4_K_M.gguf", b"GGUF\3" + bytes(59), "GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_stands_in_for_the_weights_is_named(build_dir, tmp_path_factory, name, content, words):
    made = toy_model.write_checkpoint(tmp_path_factory.mktemp("model"))
    (made / "model.safetensors").unlink()
    (made / name).write_bytes(content)
    done = subprocess.run(
        [build_dir / "latens", "run", made, "a", *toy_model.FLAGS], capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and words in line


def refusal(build_dir, model, *flags):
    command = [build_dir / "latens", "serve", model, "--port", "0", *map(str, [*toy_model.FLAGS, *flags])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "name", ["tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json"]
)
def test_a_dangling_link_stops_the_start(build_dir, folder, name):
    (folder / name).unlink()
    (folder / name).symlink_to("../blobs/0")
    assert f"{name}: it is a link to a file that is missing" in refusal(build_dir, folder)


def test_an_error_page_in_place_of_the_template_stops_the_start(build_dir, folder):
    page = folder / "chat_template.jinja"
    page.write_text("Entry not found")
    for flags in ([], ["--chat-template", page]):
        assert str(page) in refusal(build_dir, folder, *flags)


def test_files_may_change_under_a_running_server(build_dir, folder):
    request = {"max_tokens": 20, "logprobs": 1, "ignore_eos": True}
    first, second = sorted(folder.glob("*.safetensors"))
    with Server(build_dir, folder, *toy_model.FLAGS, "--no-enable-prefix-caching") as server:
        expected = server.complete("naïve", **request)["choices"]
        with first.open("r+b") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little"))
            file.write(bytes(first.stat().st_size - file.tell()))
        assert server.complete("naïve", **request)["choices"] == expected
        os.truncate(second, 0)
        assert server.complete("naïve", **request)["choices"] == expected


def start_running(build_dir, folder, *flags):
    command = [build_dir / "latens", "run", folder, "a", "--max-tokens", "1", *toy_model.FLAGS, *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def add_a_hole(folder, size):
    """A shard that takes long to fingerprint, and no room. Its tensor lies past the model's layers."""
    shard, name = folder / "hole.safetensors", "model.layers.99.weight"
    header = json.dumps({name: {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
    shard.write_bytes((248).to_bytes(8, "little") + header.ljust(248).encode())
    os.truncate(shard, 256 + size)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"][name] = shard.name
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return shard


def test_a_file_that_is_written_while_it_is_loaded_is_named(build_dir, folder, tmp_path):
    shard = add_a_hole(folder, 1 << 29)
    with start_running(build_dir, folder, "--kv-pool", f"file://{tmp_path}/pool") as program:
        while program.poll() is None:
            os.utime(shard)
        assert program.returncode == 1 and f"{shard} changed while" in program.stderr.read()
    assert not list(tmp_path.glob("pool/*/*.kv"))


def test_a_file_that_is_cut_short_while_it_is_loaded_is_named(build_dir, folder, tmp_path):
    shard = add_a_hole(folder, 1 << 34)
    with start_running(build_dir, folder, "--kv-pool", f"file://{tmp_path}/pool") as program:
        wait_for(lambda: shard.name in Path(f"/proc/{program.pid}/maps").read_text(), "the file to be mapped")
        os.truncate(shard, 256)
        assert program.wait(20) == 1 and f"{shard} was cut short" in program.stderr.read()


def test_a_top_p_of_zero_keeps_the_likeliest_token(build_dir, folder):
    (folder / "generation_config.json").write_text('{"top_p": 0.0, "temperature": 5}')
    with Server(build_dir, folder, *toy_model.FLAGS) as server:
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20}
        replies = [
            server.post("/v1/chat/completions", **request, **more) for more in ({}, {"temperature": 0})
        ]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_fresh_servers_sample_alike_only_with_a_seed(serve_toy):
    def reply(*flags):
        with serve_toy(*flags) as server:
            return server.complete("a", temperature=5, max_tokens=30, ignore_eos=True)["choices"]

    assert reply() != reply() and reply("--seed", 0) == reply("--seed", 0)
