"""A checkpoint as people really save it serves the same answers, and what is not one says what it is."""

import json
import pickle
import shutil
import subprocess

import pytest
import toy_model
from safetensors.numpy import save_file
from serving import Server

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
