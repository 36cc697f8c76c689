"""Beam search, and more alternatives than the sampler reports, which wide beams need too."""

import numpy as np
import pytest
import toy_model
from parity import AS_IDS, drafting

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = [toy_model.BOS, *range(40, 80)]
BEAMS = {"use_beam_search": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(serve_toy):
    with serve_toy("--max-model-len", 300, "--max-logprobs", -1) as running:
        yield running


@pytest.fixture(scope="module")
def model(toy_checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(toy_checkpoint, dtype=torch.float32).requires_grad_(False)


def logprobs_of(model, tokens):
    import torch

    return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def beams_of(server, **fields):
    return [choice["token_ids"] for choice in server.complete(PROMPT, **BEAMS | fields)["choices"]]


@pytest.mark.parametrize("width", [2, 12])
def test_beams_are_those_of_transformers(server, model, width):
    import torch

    expected = model.generate(
        torch.tensor([PROMPT]), num_beams=width, num_return_sequences=width, max_new_tokens=6
    )
    reply = server.complete([PROMPT, PROMPT], n=width, max_tokens=6, logprobs=2, **BEAMS | AS_IDS)
    assert [choice["token_ids"] for choice in reply["choices"]] == 2 * expected[:, len(PROMPT) :].tolist()
    assert reply["usage"]["total_tokens"] == 2 * (len(PROMPT) + 6 * width)
    last = reply["choices"][-1]
    rows = logprobs_of(model, PROMPT + last["token_ids"])[len(PROMPT) - 1 : -1]
    assert last["text"] == toy_model.make_tokenizer().decode(last["token_ids"])
    for token, top, row in zip(last["token_ids"], last["logprobs"]["top_logprobs"], rows, strict=True):
        assert top == pytest.approx(
            {f"token_id:{t}": row[t] for t in (token, *np.argsort(-row)[:2])}, abs=1e-3
        )


@pytest.mark.parametrize("penalty", [-1, 0, 1, 3])
def test_ended_beams_are_ranked_with_the_length_penalty(server, model, penalty):
    """The expected search never stops early."""
    stops, width, live, ended = range(4, 60), 3, [(0, [])], []
    for _ in range(9):
        rows = [(total, beam, logprobs_of(model, PROMPT + beam)[-1]) for total, beam in live]
        longer = [
            (total + row[t], [*beam, t]) for total, beam, row in rows for t in np.argsort(-row)[: 2 * width]
        ]
        ended += [each for each in longer if each[1][-1] in stops]
        live = sorted((each for each in longer if each[1][-1] not in stops), reverse=True)[:width]
    best = sorted(ended + live, key=lambda each: -each[0] / len(each[1]) ** penalty)[:width]
    assert ended
    fields = {"n": width, "max_tokens": 9, "stop_token_ids": [*stops], "length_penalty": penalty}
    assert beams_of(server, **fields) == [beam for _, beam in best]


def test_a_search_that_is_left_or_fails_frees_its_pages(server):
    body = {"prompt": PROMPT, "n": 100, "max_tokens": 250, "stream": True, **BEAMS}
    with server.send(COMPLETIONS, **body) as connection:
        connection.recv(1)
    assert (
        server.http.post(COMPLETIONS, json=BEAMS | {"prompt": [toy_model.POISON], "n": 3}).status_code == 500
    )
    server.wait_for_metric("vllm:request_success_total", 100, finished_reason="abort")
    server.wait_for_metric("latens:kv_cache_pages_in_use", 0)


def test_a_search_keeps_only_the_ends_that_may_win(serve_toy):
    """Each round ends 10,000 beams."""
    fields = {"n": 100, "max_tokens": 40, "stop_token_ids": [*range(160)], "length_penalty": 9}
    with serve_toy("--max-model-len", 300, "--max-logprobs", -1) as server:
        beams_of(server, **fields | {"max_tokens": 2})
        before = server.mebibytes("VmHWM")
        assert {len(beam) for beam in beams_of(server, **fields)} == {40}
        assert server.mebibytes("VmHWM") < before + 20


def test_the_beams_copies_of_the_prompt_count_as_memory(serve_toy):
    limits = ["--max-body-bytes", 10**5, "--max-request-memory-bytes", 1 << 20]
    body = {"prompt": [9] * 2000, "n": 100, "max_tokens": 1}
    with serve_toy("--max-logprobs", -1, *limits) as server:
        assert len(server.complete(**body)["choices"]) == 100
        reply = server.http.post(COMPLETIONS, json=body | {"use_beam_search": True})
    assert reply.status_code == 400 and "--max-request-memory-bytes" in reply.text


def test_later_rounds_are_no_prompts_for_the_pool_or_the_metrics(serve_toy, tmp_path):
    def costs(max_tokens):
        with serve_toy("--kv-pool", f"file://{tmp_path}/{max_tokens}") as server:
            beams_of(server, n=4, max_tokens=max_tokens)
            server.settle_pool()
            names = ["vllm:prompt_tokens_total", "latens:kv_pool_store_written_bytes_total"]
            return [server.metric(name) for name in names]

    assert costs(12) == costs(1) > [4 * len(PROMPT), 0]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 161),
        ("stop", "a"),
        ("min_tokens", 1),
        ("prompt_logprobs", 0),
        ("response_format", {"type": "json_object"}),
    ],
)
def test_beam_search_refuses_what_it_would_ignore(server, field, value):
    reply = server.http.post(COMPLETIONS, json=BEAMS | {"prompt": PROMPT, field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(("of_prompt", "of_reply"), [(-1, 21), (3, -1), (50, 0)])
def test_many_alternatives(server, model, of_prompt, of_reply):
    """The prompt has more positions than a step returns rows of logits."""
    fields = {"prompt_logprobs": of_prompt, "logprobs": True, "top_logprobs": of_reply, "max_tokens": 3}
    reply = server.post(CHAT, messages=[{"role": "user", "content": "1" * 70}], **fields | AS_IDS)
    prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
    rows = logprobs_of(model, prompt + choice["token_ids"])

    def likeliest(row, count):
        return pytest.approx(np.sort(row)[::-1][: None if count < 0 else count], abs=1e-3)

    for top, row in zip(reply["prompt_logprobs"][1:], rows, strict=False):
        assert [each["logprob"] for each in top.values()] == pytest.approx(row[[*map(int, top)]], abs=1e-3)
        ranked = sorted(top.values(), key=lambda each: each["rank"])[: None if of_prompt < 0 else of_prompt]
        assert [each["logprob"] for each in ranked] == likeliest(row, of_prompt)
    for position, row in zip(choice["logprobs"]["content"], rows[len(prompt) - 1 : -1], strict=True):
        top = position["top_logprobs"]
        assert [each["logprob"] for each in top] == likeliest(row, of_reply)
        assert [row[int(each["token"].removeprefix("token_id:"))] for each in top] == likeliest(row, of_reply)


@pytest.mark.device
@pytest.mark.parametrize("flags", [drafting("mtp"), ["-pp", 2]], ids=["mtp", "pipeline"])
def test_many_alternatives_begin_with_the_samplers_own(serve, oracle, flags):
    """More requests decode than a step returns rows of logits."""
    prompts = [[9, first, 7] for first in range(20, 60)]
    with serve(oracle / "dense-mtp", "--max-logprobs", 30, *flags) as server:
        few, many = (
            server.complete(prompts, max_tokens=5, logprobs=count, ignore_eos=True, **AS_IDS)["choices"]
            for count in (3, 30)
        )
    for short, long in zip(few, many, strict=True):
        for start, top in zip(*(each["logprobs"]["top_logprobs"] for each in (short, long)), strict=True):
            assert len(top) == 30 and dict([*top.items()][:3]) == pytest.approx(start, abs=1e-3)


@pytest.mark.device
@pytest.mark.parametrize(
    ("name", "flags"),
    [("dense-mtp", ["-dp", 2, "-ep"]), ("hybrid-mtp", drafting("mtp")), ("deepseek_v41", [])],
    ids=["engines", "states", "compressors"],
)
def test_beams_from_the_cache_are_those_computed_anew(serve, oracle, name, flags):
    def beams(*more):
        with serve(oracle / name, *more) as server:
            return beams_of(server, n=3, max_tokens=6)

    assert beams(*flags) == beams("--no-enable-prefix-caching")
