"""The parts of the Python package that need no PyTorch."""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest
import toy_model

import latens
from latens import LLM, SamplingParams, StructuredOutputsParams, _structs

INCLUDE = Path(__file__).parents[2] / "include"


def test_structs_match_the_headers(tmp_path):
    lines = [f'#include "{header}"' for header in INCLUDE.glob("latens/*.h")]
    for name, struct in vars(_structs).items():
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure):
            c_name = "latens" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name)
            for field, _ in struct._fields_:
                place = getattr(struct, field)
                same = f"offsetof({c_name}, {field}) == {place.offset}"
                same += f" && sizeof (({c_name} *)0)->{field} == {place.size}"
                lines.append(f'_Static_assert({same}, "{name}.{field}");')
    assert len(lines) > 100
    (tmp_path / "layout.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", f"-I{INCLUDE}", tmp_path / "layout.c"], check=True)


@pytest.fixture(scope="module")
def llm(toy_checkpoint):
    with LLM(toy_checkpoint, device="cpu", threads=1, dtype="float32", kv_cache_memory_bytes="256M") as llm:
        yield llm


def test_generates_what_the_server_does(llm, serve_toy):
    fields = dict(max_tokens=12, temperature=0.9, top_k=30, seed=5, presence_penalty=0.5, logit_bias={70: 3})
    prompts, messages = ["The naïve 你好", [0, 50, 60]], [{"role": "user", "content": "Hi\0"}]
    results = llm.generate(prompts, SamplingParams(**fields, logprobs=2, prompt_logprobs=0))
    (answer,) = llm.chat(messages, SamplingParams(**fields))
    with serve_toy() as server:
        for prompt, result in zip(prompts, results, strict=True):
            (choice,), (output,) = (
                server.complete(prompt, **fields, logprobs=2, return_token_ids=True)["choices"],
                result.outputs,
            )
            assert (output.text, output.token_ids, output.finish_reason) == (
                choice["text"],
                choice["token_ids"],
                "length",
            )
            chosen = [entry[token] for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
            assert chosen == pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-4)
            assert [list(entry) for entry in result.prompt_logprobs[1:]] == [
                [t] for t in result.prompt_token_ids[1:]
            ]
        assert (
            answer.outputs[0].text
            == server.post("/v1/chat/completions", messages=messages, **fields)["choices"][0]["message"][
                "content"
            ]
        )


def test_choices_stops_and_cached_tokens(llm):
    prompt = list(range(20, 60))
    (first,) = llm.generate(prompt, SamplingParams(n=2, seed=1))
    assert first.num_cached_tokens == 0 and first.outputs[0].token_ids != first.outputs[1].token_ids
    stop = first.outputs[0].token_ids[0]
    again, salted = llm.generate(
        [prompt] * 2, [SamplingParams(seed=1, stop_token_ids=[stop]), SamplingParams(cache_salt="x")]
    )
    assert (again.num_cached_tokens, salted.num_cached_tokens) == (39, 0)
    assert (again.outputs[0].finish_reason, again.outputs[0].stop_reason) == ("stop", stop)
    assert llm.generate([]) == []


def structured(**form):
    return SamplingParams(structured_outputs=StructuredOutputsParams(**form), max_tokens=500, seed=1, n=2)


def test_structured_outputs(llm):
    schema = {"type": "object", "properties": {"a": {"enum": [1, "é"]}}, "required": ["a"]}
    results = llm.generate(
        ["a", "b", "c"], [structured(json=schema), SamplingParams(), structured(json=json.dumps(schema))]
    )
    for output in results[0].outputs + results[2].outputs:
        jsonschema.validate(json.loads(output.text), schema)
    assert results[1].outputs[0].finish_reason == "length"
    assert llm.generate("a", structured(json_object=True))[0].outputs[0].text.lstrip().startswith("{")


def test_a_structured_chat_reply_may_reason_first(tmp_path):
    toy_model.write_scripted_checkpoint(
        tmp_path, toy_model.TEMPLATE, [["hm", "</think>", "[1, 2]"]], special=["</think>"]
    )
    with LLM(tmp_path, device="cpu", threads=1, max_model_len=1024) as llm:
        asked = [{"role": "user", "content": "Hi"}]
        (result,) = llm.chat(
            asked, structured(json={"type": "array"}), chat_template_kwargs={"enable_thinking": True}
        )
    assert [(output.reasoning, output.text) for output in result.outputs] == [("hm", "[1, 2]")] * 2


def test_a_failed_batch_leaves_the_next_alone(llm):
    (expected,) = llm.generate("fox", SamplingParams(temperature=0))
    for prompts, params, message in [
        (["a", [2**32 + 5]], None, "'prompts'"),
        (["a", [toy_model.VOCAB_SIZE]], SamplingParams(max_tokens=None, ignore_eos=True), "'prompt'"),
        (["a", [toy_model.POISON]], None, "NaN"),
        ("a", SamplingParams(temperature="hot"), "'temperature'"),
        ("a", SamplingParams(top_p=2), "'top_p'"),
        ("a", SamplingParams(stop="a\0b"), "'stop'"),
        ("a", SamplingParams(max_tokens=2**32 + 1), "'max_tokens'"),
        ("a", structured(json={"not": {}}), "'not'"),
        ("a", structured(json="{"), "'structured_outputs'"),
        ("a", structured(), "'structured_outputs'"),
        ("a", [SamplingParams()] * 2, "'sampling_params'"),
    ]:
        with pytest.raises(latens.Error, match=message):
            llm.generate(prompts, params)
    assert llm.generate("fox", SamplingParams(temperature=0))[0].outputs == expected.outputs


def test_a_wrong_option_or_a_closed_model_is_an_error(toy_checkpoint):
    with pytest.raises(latens.Error, match="max.modl.len"):
        LLM(toy_checkpoint, max_modl_len=5)
    llm = LLM(toy_checkpoint, device="cpu", threads=1, max_model_len=64, enable_prefix_caching=False)
    llm.close()
    with pytest.raises(latens.Error, match="closed"):
        llm.generate("a")


def test_prefix_cache():
    cache = latens.PrefixCache(page_count=6, page_size=4)
    with cache.open(range(6)) as first:
        first.append([6, 99])
        first.truncate(7)
        first.publish()
        with cache.open([*range(6), 50, 51]) as second:
            assert (second.cached_count, second.pages[0]) == (6, first.pages[0])
            assert second.copy == (first.pages[1], second.pages[1])
            assert second.slots() == [4 * second.pages[1] + 2, 4 * second.pages[1] + 3]
            with pytest.raises(latens.OutOfPagesError):
                second.append(range(16))
            assert (len(second), cache.available) == (8, 3)
    assert (cache.available, cache.lookup(range(9)), cache.lookup(range(9), salt="other")) == (6, 7, 0)
    cache.clear()
    assert cache.lookup(range(9)) == 0
    with pytest.raises(latens.Error, match="closed"):
        first.publish()
