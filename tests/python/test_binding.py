"""The parts of the Python package that need no PyTorch."""

import ctypes
import json
import pickle
import re
import subprocess
from pathlib import Path
from unittest import mock

import jsonschema
import numpy as np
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
            if hasattr(struct, "size"):
                lines.append(f'_Static_assert(sizeof({c_name}) == {ctypes.sizeof(struct)}, "{name}");')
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
        brief = SamplingParams(temperature=0, thinking_token_budget=0, skip_special_tokens=False)
        (short,) = llm.chat(asked, brief, chat_template_kwargs={"enable_thinking": True})
    assert short.outputs[0].text.startswith("</think>")
    assert [(output.reasoning, output.text) for output in result.outputs] == [("hm", "[1, 2]")] * 2


def test_a_reasoning_parser_may_be_named(tmp_path):
    """Only this parser takes text for reasoning when no tag has opened it."""
    toy_model.write_scripted_checkpoint(tmp_path, toy_model.TEMPLATE, [["hm", "</think>", "[1, 2]"]])
    with LLM(tmp_path, device="cpu", threads=1, max_model_len=1024, reasoning_parser="deepseek_r1") as llm:
        output = llm.chat([{"role": "user", "content": "Hi"}], structured(json={"type": "array"}))[0].outputs[
            0
        ]
    assert (output.reasoning, output.text) == ("hm", "[1, 2]")
    with pytest.raises(latens.Error, match="no reasoning-parser 'absent'"):
        LLM(tmp_path, reasoning_parser="absent")


def test_a_reply_stops_where_the_context_ends(toy_checkpoint):
    options = dict(max_model_len=np.int64(32), enforce_eager=np.True_, served_model_name="toy")
    with LLM(toy_checkpoint, device="cpu", threads=1, **options) as llm:
        results = llm.generate([[70] * 2, [70] * 31], SamplingParams(max_tokens=4096, ignore_eos=True))
        with pytest.raises(latens.ArgumentError, match="maximum context length"):
            llm.generate([70] * 32)
    assert [(len(r.outputs[0].token_ids), r.outputs[0].finish_reason) for r in results] == [
        (30, "length"),
        (1, "length"),
    ]


def test_prompts_may_come_in_any_container(llm):
    def ids(results):
        return [result.prompt_token_ids for result in results]

    texts, rows = {"first": "a", "second": "b"}, [[70, 71], [72, 73]]
    expected = ids(llm.generate(["a", "b"]))
    assert ids(llm.generate(texts.values())) == ids(llm.generate(map(str.lower, "AB"))) == expected
    assert (
        ids(llm.generate(np.array(rows)))
        == ids(llm.generate(np.array(rows[0])) + llm.generate(rows[1]))
        == rows
    )
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    assert ids(llm.chat(np.array(chats))) == ids(llm.chat(iter(chats))) == ids(llm.chat(chats))


def test_a_seed_of_minus_one_is_none(llm):
    first, second = llm.generate(["a", "a"], SamplingParams(seed=-1, temperature=30, ignore_eos=True))
    assert first.outputs != second.outputs


def test_a_failed_batch_leaves_the_next_alone(llm):
    (expected,) = llm.generate("fox", SamplingParams(temperature=0))
    for prompts, params, message in [
        (["a", [2**32 + 5]], None, "'prompts'"),
        (["a", [toy_model.VOCAB_SIZE]], SamplingParams(max_tokens=None, ignore_eos=True), "'prompt'"),
        (["a", [toy_model.POISON]], None, "NaN"),
        ({"prompt": "a", "multi_modal_data": {}}, None, "multi_modal_data"),
        ("a", SamplingParams(temperature="hot"), "'temperature'"),
        ("a", SamplingParams(top_p=2), "'top_p'"),
        ("a", SamplingParams(stop="a\0b"), "'stop'"),
        ("a", SamplingParams(max_tokens=2**32 + 1), "'max_tokens'"),
        ("a", structured(json={"contains": {}}), "'contains'"),
        ("a", structured(json="{"), "'structured_outputs'"),
        ("a", SamplingParams(structured_outputs={"regex": "a"}), "'structured_outputs'"),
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


def test_vllms_prompts_and_results(llm):
    ids, params = llm.get_tokenizer().encode("The dog"), SamplingParams(temperature=0, logprobs=3)
    params.max_tokens = 5
    prompts = ["The dog", {"prompt": "The dog"}, latens.TokensPrompt(prompt_token_ids=ids)]
    results = llm.generate(prompts, params, use_tqdm=False) + llm.generate(prompts[2], params)
    assert len({result.request_id for result in results}) == 4
    assert {(*result.prompt_token_ids, *result.outputs[0].token_ids) for result in results} == {
        (*ids, *results[0].outputs[0].token_ids)
    }
    (output,) = results[0].outputs
    chosen = [entry[token] for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert [each.rank for each in chosen] == [1] * 5
    assert output.cumulative_logprob == pytest.approx(sum(each.logprob for each in chosen))
    assert [each.decoded_token for each in chosen] == llm.get_tokenizer().batch_decode(
        [[t] for t in output.token_ids]
    )
    assert llm.generate({"prompt": "The dog"})[0].num_cached_tokens == len(ids) - 1
    assert llm.generate({"prompt": "The dog", "cache_salt": "other"})[0].num_cached_tokens == 0
    assert llm.reset_prefix_cache() and llm.generate("The dog")[0].num_cached_tokens == 0


def test_vllms_other_sampling_fields(llm):
    def first(prompt="The dog", more=None, **fields):
        return llm.generate(prompt, SamplingParams(temperature=0, **fields), **more or {})[0]

    encode = llm.get_tokenizer().encode
    plain = first(logprobs=20).outputs[0]
    assert set(first(allowed_token_ids=[70, 71]).outputs[0].token_ids) <= {70, 71}
    word = llm.get_tokenizer().decode(first(allowed_token_ids=[70, 71]).outputs[0].token_ids[0])
    assert word not in first(allowed_token_ids=[70, 71], bad_words=[word]).outputs[0].text
    token, expected = list(plain.logprobs[0].items())[7]
    assert first(logprob_token_ids=[token]).outputs[0].logprobs[0][token] == pytest.approx(expected, abs=1e-4)
    scored = first([*encode("The dog"), token], prompt_logprobs=0).prompt_logprobs[-1]
    assert scored[token].rank == expected.rank == 8
    assert first(structured_outputs=StructuredOutputsParams(choice=["yes", "no"])).outputs[0].text in (
        "yes",
        "no",
    )
    assert re.fullmatch(
        r"\d{3}", first(structured_outputs=StructuredOutputsParams(regex=r"\d{3}")).outputs[0].text
    )
    for side, kept in [("left", [72, 73]), ("right", [70, 71])]:
        cut = dict(tokenization_kwargs=dict(truncate_prompt_tokens=2, truncation_side=side))
        assert first([70, 71, 72, 73], cut).prompt_token_ids == kept


def test_the_tokenizer_answers_as_transformers_does(llm, toy_checkpoint):
    from transformers import AutoTokenizer

    ours, theirs = (
        pickle.loads(pickle.dumps(llm.get_tokenizer())),
        AutoTokenizer.from_pretrained(toy_checkpoint),
    )

    def padded(t):
        t.pad_token, t.padding_side = t.eos_token, "left"
        return t.pad_token_id, t(["a", "a dog"], padding=True, return_tensors="np").input_ids.tolist()

    def with_another_template(t):
        t.chat_template = "{{ messages[0].content }}!"
        return t.apply_chat_template(messages, tokenize=False)

    messages = [{"role": "user", "content": "naïve 你好"}]
    for use in [
        lambda t: (t.eos_token, t.eos_token_id, t.bos_token_id, t.pad_token, len(t)),
        lambda t: (t("a dog").input_ids, t(["a", "b"], add_special_tokens=False)["input_ids"]),
        lambda t: t.batch_decode([[0, 70, 1], t.encode("你好")], skip_special_tokens=True),
        lambda t: t.convert_tokens_to_ids(["<|turn|>", "<|end|>", "Ġ", "Ġthe"]),
        lambda t: (dict(t("a dog")), t.tokenize("a dog"), t.convert_ids_to_tokens([70]), t.chat_template),
        lambda t: t.encode("a lazy dog", truncation=True, max_length=3),
        lambda t: t.batch_decode([[70, 71]], clean_up_tokenization_spaces=False),
        lambda t: t.apply_chat_template(messages, return_dict=False, return_tensors="np").tolist(),
        lambda t: t.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=True
        ),
        lambda t: t.apply_chat_template([messages] * 2, return_dict=True)["input_ids"],
        padded,
        with_another_template,
    ]:
        assert use(ours) == use(theirs)


def test_the_tokenizer_says_what_needs_transformers(toy_checkpoint, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    tokenizer = latens.tokenizer.Tokenizer(toy_checkpoint)
    assert tokenizer.eos_token_id == toy_model.EOS and not hasattr(tokenizer, "get_vocab")
    with pytest.raises(latens.ArgumentError, match="'padding' needs transformers"):
        tokenizer(["a"], padding=True)


def test_progress_goes_to_tqdm_or_a_terminal(llm, capsys, monkeypatch):
    from tqdm import tqdm

    llm.generate(["a", "b"], SamplingParams(n=2), use_tqdm=tqdm)
    assert "4/4" in capsys.readouterr().err
    llm.generate("a")
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    llm.generate(["a", "b"])
    assert capsys.readouterr().err.endswith("] 2/2\n")


def test_several_ranks(llm, toy_checkpoint, caplog):
    def interrupting(**_):
        return mock.Mock(update=mock.Mock(side_effect=KeyboardInterrupt))

    params, messages = SamplingParams(temperature=0, logprobs=1), [{"role": "user", "content": "Hi"}]
    options = dict(
        device="cpu", threads=1, dtype="float32", kv_cache_memory_bytes="256M", tensor_parallel_size=2
    )
    with caplog.at_level("INFO", "latens"), LLM(toy_checkpoint, swap_space=4, **options) as two:
        assert caplog.text.count("no effect in Latens: --swap-space") == 1
        with pytest.raises(latens.ArgumentError, match="'top_p'") as refusal:
            two.generate("a", SamplingParams(top_p=2))
        assert refusal.value.param == "top_p"
        with pytest.raises(KeyboardInterrupt):
            two.generate(
                ["a", "b"], [params, SamplingParams(max_tokens=None, ignore_eos=True)], use_tqdm=interrupting
            )
        for use in (lambda m: m.generate("The dog", params), lambda m: m.chat(messages, params)):
            ours, alone = (use(model)[0].outputs[0] for model in (two, llm))
            assert ours.text == alone.text and ours.logprobs[0][ours.token_ids[0]].rank == 1
            assert ours.cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=1e-3)
        assert two.get_tokenizer().encode("a") == llm.get_tokenizer().encode("a")
    with pytest.raises(latens.Error, match="/no/such"):
        LLM("/no/such", **options)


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
