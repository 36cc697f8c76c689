"""vLLM's further request fields and reply shapes, and `latens run-batch`."""

import json
import subprocess

import numpy as np
import pytest
import toy_model
from serving import environment

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = "The quick brown fox"
QUESTION = [{"role": "user", "content": PROMPT}]
TOKENIZER = toy_model.make_tokenizer()


@pytest.fixture(scope="module")
def server(serve_toy):
    with serve_toy("--max-model-len", 300, "--root-path", "/llm/") as running:
        yield running


@pytest.fixture(scope="module")
def reference(toy_checkpoint):
    """transformers' log-probabilities after each of the tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(toy_checkpoint, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1).detach().numpy()


def tokens_of(server, prompt=PROMPT, **fields):
    return server.complete(prompt, return_token_ids=True, **fields)["choices"][0]["token_ids"]


@pytest.mark.parametrize("count", [0, 3])
def test_prompt_logprobs(server, reference, count):
    chat = server.post(CHAT, messages=QUESTION, prompt_logprobs=count, return_token_ids=True, max_tokens=1)
    completions = server.complete([PROMPT, "a dog"], prompt_logprobs=count, return_token_ids=True, n=2)
    for holder in (chat, *completions["choices"]):
        tokens, (first, *positions) = holder["prompt_token_ids"], holder["prompt_logprobs"]
        assert first is None
        for token, position, row in zip(tokens[1:], positions, reference(tokens)[:-1], strict=True):
            order = np.argsort(-row).tolist()
            assert list(map(int, position)) == [token, *(t for t in order[:count] if t != token)]
            for key, entry in position.items():
                assert entry["logprob"] == pytest.approx(row[int(key)], abs=1e-3)
                assert entry["rank"] == order.index(int(key)) + 1 and entry["decoded_token"]


def test_logprobs_of_chosen_tokens(server, reference):
    fields = {"logprob_token_ids": [9, 200, 7], "return_tokens_as_token_ids": True, "return_token_ids": True}
    (completion,) = server.complete(PROMPT, logprobs=1, max_tokens=3, **fields)["choices"]
    chat = server.post(CHAT, messages=QUESTION, logprobs=True, max_tokens=3, **fields)
    (answer,) = chat["choices"]
    listed = [{e["token"]: e["logprob"] for e in at["top_logprobs"]} for at in answer["logprobs"]["content"]]
    for prompt, reply, positions in (
        (completion["prompt_token_ids"], completion["token_ids"], completion["logprobs"]["top_logprobs"]),
        (chat["prompt_token_ids"], answer["token_ids"], listed),
    ):
        for token, position, row in zip(reply, positions, reference(prompt + reply)[-4:-1], strict=True):
            assert position == pytest.approx({f"token_id:{t}": row[t] for t in (token, 9, 200, 7)}, abs=1e-3)


def test_allowed_tokens(server, reference):
    allowed, prompt = [11, 50, 51, 170, 319], TOKENIZER.encode(PROMPT).ids
    reply = tokens_of(server, allowed_token_ids=allowed)
    assert reply == [
        allowed[row[allowed].argmax()] for row in reference(prompt + reply)[len(prompt) - 1 : -1]
    ]
    assert set(tokens_of(server, allowed_token_ids=allowed, temperature=50, max_tokens=200)) == set(allowed)
    impossible = {"prompt": "a", "allowed_token_ids": [toy_model.EOS], "min_tokens": 2}
    assert server.http.post(COMPLETIONS, json=impossible).status_code == 400


@pytest.mark.parametrize("drafts", [False, True])
def test_bad_words(server, serve_toy, drafts):
    letters = [TOKENIZER.token_to_id(letter) for letter in "123"]
    fields = {"allowed_token_ids": letters, "temperature": 50, "max_tokens": 250, "seed": 1}

    def check(running):
        def text(**more):
            return running.complete("123123", **fields, **more)["choices"][0]["text"]

        assert all(word in text() for word in ("123", "22", "3"))
        barred = text(bad_words=["123", "22"])
        assert "123" not in barred and "22" not in barred and "12" in barred and "23" in barred
        assert set(text(bad_words=["3"])) == {"1", "2"}

    if not drafts:
        check(server)
        return
    config = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with serve_toy("--speculative-config", json.dumps(config)) as drafting:
        check(drafting)
        assert drafting.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_truncation(server):
    def kept(prompt, count, **fields):
        reply = server.complete(prompt, truncate_prompt_tokens=count, return_token_ids=True, **fields)
        return reply["choices"][0]["prompt_token_ids"]

    tokens = list(range(5, 315))
    assert (kept(tokens, 4), kept(tokens, 4, truncation_side="right")) == (tokens[-4:], tokens[:4])
    assert (kept(tokens, -1, max_tokens=10), kept(tokens[:3], 4)) == (tokens[-290:], tokens[:3])
    for side in ("left", "right"):
        truncating = toy_model.make_tokenizer()
        truncating.enable_truncation(3, direction=side)
        assert kept(PROMPT * 2000, 3, truncation_side=side) == truncating.encode(PROMPT * 2000).ids
    (echoed,) = server.complete(PROMPT, truncate_prompt_tokens=3, echo=True, logprobs=0, max_tokens=0)[
        "choices"
    ]
    assert echoed["text"] == "".join(echoed["logprobs"]["tokens"]) == TOKENIZER.decode(kept(PROMPT, 3))
    whole = server.post("/tokenize", messages=QUESTION)["tokens"]
    reply = server.post(
        CHAT, messages=QUESTION, truncate_prompt_tokens=5, return_token_ids=True, max_tokens=1
    )
    assert reply["prompt_token_ids"] == whole[-5:]


def test_further_fields_of_chat(server):
    plain, added = (server.post("/tokenize", messages=QUESTION, add_special_tokens=x) for x in (False, True))
    assert added["tokens"] == [toy_model.BOS, *plain["tokens"]] and plain["token_strs"] is None
    body = {"messages": [*QUESTION, {"role": "assistant", "content": "It"}], "continue_final_message": True}
    body |= {"temperature": 0, "max_tokens": 3, "return_prompt_text": True}
    plain, echoed = (server.post(CHAT, **body, echo=echo) for echo in (False, True))
    assert echoed["choices"][0]["message"]["content"] == "It" + plain["choices"][0]["message"]["content"]
    assert plain["prompt_text"].endswith("<|turn|>assistant\nIt")
    assert plain["prompt_logprobs"] is plain["prompt_token_ids"] is plain["choices"][0]["token_ids"] is None


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": -1},
        {"prompt_logprobs": 1, "stream": True},
        {"logprob_token_ids": [1]},
        {"logprob_token_ids": list(range(21)), "logprobs": 0},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [toy_model.VOCAB_SIZE]},
        {"bad_words": [""]},
        {"bad_words": ["a"] * 1000},
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": 301},
        {"truncation_side": "middle"},
        {"repetition_detection": {"min_count": 2}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_field_is_named(server, fields):
    reply = server.http.post(COMPLETIONS, json={"prompt": "a", **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(fields)))


def test_further_routes(server):
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    assert server.http.get("/llm/load").json() == server.http.get("/load").json() == {"server_load": 0}
    assert server.post(f"/llm{COMPLETIONS}", prompt="a") and server.http.get("/llmload").status_code == 404


# latens run-batch.


@pytest.fixture
def run_batch(build_dir, toy_checkpoint, tmp_path):
    def function(content, *flags):
        (tmp_path / "in").write_bytes(content)
        command = [build_dir / "latens", "run-batch", "--model", toy_checkpoint, *toy_model.FLAGS]
        command += ["-i", tmp_path / "in", "-o", tmp_path / "out", *flags]
        return subprocess.run(command, capture_output=True, text=True, env=environment())

    return function


def line(custom_id, url, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def test_a_batch_gives_what_the_server_does(server, run_batch, tmp_path):
    schema = {"type": "json_schema", "schema": {"enum": ["a", "b"]}}
    bodies = [(COMPLETIONS, {"prompt": [PROMPT, str(i)], "n": 2, "max_tokens": 30 - i}) for i in range(20)]
    bodies.append((CHAT, {"messages": QUESTION, "response_format": schema, "logprobs": True}))
    lines = [line(f'"{i}"\n', url, **body, seed=i) for i, (url, body) in enumerate(bodies)]
    bad = [
        line("a", "/v1/embeddings"),
        line("b", CHAT, messages=QUESTION, stream=True),
        line("c", CHAT, model="x"),
    ]
    (tmp_path / "out").write_text("earlier results\n" * 10_000)
    done = run_batch(b"\xef\xbb\xbf" + b"\r\n\r\n".join(bad + lines), "--max-num-queued-reqs", "8")
    assert done.returncode == 0 and "3 of 24 requests failed" in done.stderr
    results = [json.loads(text) for text in (tmp_path / "out").read_text().split("\n")[:-1]]
    failures = [(r["response"]["status_code"], r["error"]["error"]["param"]) for r in results[:3]]
    assert failures == [(400, "url"), (400, "stream"), (404, "model")]
    for i, ((url, body), result) in enumerate(zip(bodies, results[3:], strict=True)):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (
            f'"{i}"\n',
            None,
            200,
        )
        ours, served = result["response"]["body"]["choices"], server.post(url, **body, seed=i)["choices"]
        assert [c.get("text", c.get("message")) for c in ours] == [
            c.get("text", c.get("message")) for c in served
        ]


def test_a_batch_may_be_saved_in_other_ways(server, run_batch, tmp_path):
    body = {"prompt": "é\u2028", "temperature": 0}
    lines = [line(name, url, **body) for name, url in (("a", COMPLETIONS), ("b", "/completions"))]
    requests, text = [*map(json.loads, lines)], server.post(COMPLETIONS, **body)["choices"][0]["text"]
    for content in (
        json.dumps(requests, indent=2, ensure_ascii=False).encode(),
        "\n".join(json.dumps(request, indent=2) for request in requests).encode(),
        b"\r".join(lines),
        b"".join(b"\xef\xbb\xbf" + each + b"\r\n" for each in lines),
    ):
        assert run_batch(content).returncode == 0
        results = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
        answers = [(r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in results]
        assert answers == [("a", text), ("b", text)]


def test_a_bad_batch_costs_nothing(run_batch, tmp_path):
    good = line("a", COMPLETIONS, prompt="a")
    (tmp_path / "out").write_text("earlier results")
    for content, flags, words in (
        (good + b"\n\n" + good[:-1], [], "request from line 3: invalid JSON at line 3"),
        (good[:-1] + b"\n" + good, [], "request from line 1: invalid JSON at line 2"),
        (b"[" + good + b",\n", [], "line 2: invalid JSON"),
        (b"[" + good + b"]\n" + good, [], "more text follows"),
        (good + b"\nnull\n" + good, [], "line 2: it must be an object"),
        (good + b"\n\0" + good, [], "line 2: invalid JSON"),
        (b" \n", [], "no requests"),
        (b'{"url": "/v1/completions", "body": {}}', [], "line 1: 'custom_id' is required"),
        (good.decode().encode("utf-16"), [], "UTF-16"),
        (good, ["-o", tmp_path / "in"], "is the input file"),
        (good, ["--max-model-len", "999999999"], "max-model-len"),
    ):
        done = run_batch(content, *flags)
        assert done.returncode == 1 and words in done.stderr
        assert ((tmp_path / "in").read_bytes(), (tmp_path / "out").read_text()) == (
            content,
            "earlier results",
        )


def test_forwarded_tokens_replace_a_prompt_only_if_the_server_allows_it(server, serve_toy):
    body = {"messages": QUESTION, "max_tokens": 1, "return_token_ids": True}
    rendered = server.post(CHAT, **body)["prompt_token_ids"]
    body["kv_transfer_params"] = {"prompt_token_ids": [5, 6, 7]}
    assert server.post(CHAT, **body)["prompt_token_ids"] == rendered
    with serve_toy("--enable-prompt-token-ids") as trusting:
        assert trusting.post(CHAT, **body)["prompt_token_ids"] == [5, 6, 7]
        assert trusting.post(CHAT, **body, return_prompt_text=True)["prompt_token_ids"] == rendered
