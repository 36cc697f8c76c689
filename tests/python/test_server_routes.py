"""vLLM's further routes, the flags that shape its replies, and its wording of errors."""

import json
import re
import time

import pytest
import toy_model

COMPLETIONS, CHAT, BATCH = "/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch"
GENERATE = "/inference/v1/generate"
CONVERSATIONS = [[{"role": "user", "content": text}] for text in ("The quick fox", "a dog " * 9, "你好")]
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def server(serve_toy):
    flags = [
        "--enable-request-id-headers",
        "--max-tokenize-tokens",
        50,
        "--api-key",
        "key",
        "--enable-per-request-metrics",
        "--trust-request-chat-template",
    ]
    with serve_toy("--max-model-len", 300, *flags, env={"VLLM_MAX_COMPLETION_PROMPTS": "3"}) as running:
        running.http.headers["Authorization"] = "Bearer key"
        yield running


def refusal(server, path, status=400, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize(
    "fields",
    [
        {"return_token_ids": True},
        {"structured_outputs": {"regex": "[a-z]{3}"}},
        {"reasoning_effort": "low", "thinking_token_budget": 2},
        {"truncate_prompt_tokens": 9, "add_special_tokens": True},
    ],
)
def test_a_batch_answers_each_conversation_as_chat_does(server, fields):
    batch = server.post(BATCH, messages=CONVERSATIONS, **GREEDY, **fields)
    alone = [server.post(CHAT, messages=messages, **GREEDY, **fields) for messages in CONVERSATIONS]
    assert batch["choices"] == [reply["choices"][0] | {"index": i} for i, reply in enumerate(alone)]
    assert batch["object"] == "chat.completion"
    for key in ("prompt_tokens", "completion_tokens"):
        assert batch["usage"][key] == sum(reply["usage"][key] for reply in alone)


def test_a_bad_batch_is_refused(server):
    first = CONVERSATIONS[0]
    for field, value in [
        ("messages", None),
        ("messages", []),
        ("messages", first),
        ("messages", [first, "a"]),
        ("stream", True),
        ("n", 2),
        ("echo", True),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ]:
        assert refusal(server, BATCH, **{"messages": CONVERSATIONS, field: value})["param"] == field
    for bad in ([], [{"role": "user", "content": "a dog " * 10**5}], [{"role": 1}]):
        assert "conversation 1" in refusal(server, BATCH, messages=[first, bad])["message"]
    begun = [[*first, {"role": "assistant", "content": text}] for text in ("So", "<think>")]
    assert "reasoning" in refusal(server, BATCH, messages=begun, continue_final_message=True)["message"]


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, {"messages": CONVERSATIONS[0]}), (COMPLETIONS, {"prompt": [[5, 6], [7]]})]
)
def test_invocations_are_chats_or_completions(server, path, body):
    own, invoked = (server.post(at, **body, **GREEDY) for at in (path, "/invocations"))
    assert (invoked["object"], invoked["choices"], invoked["id"][:4]) == (
        own["object"],
        own["choices"],
        own["id"][:4],
    )
    assert server.http.post("/invocations", json=body | GREEDY | {"stream": True}).text.endswith("[DONE]\n\n")


def test_only_open_routes_answer_without_the_key(server):
    wrong = {"Authorization": "Bearer wrong"}
    assert server.http.get("/ping", headers=wrong).status_code == 200
    for path in ("/invocations", BATCH, "/v2/embed"):
        assert server.http.post(path, json={}, headers=wrong).status_code == 401
    refusal(server, "/v2/embed", 404)


def test_every_reply_has_one_request_id(server):
    replies = [
        server.http.get("/health"),
        server.http.get("/none"),
        server.http.post(COMPLETIONS, json={"prompt": "a"}),
    ]
    ids = {reply.headers["X-Request-Id"] for reply in replies}
    assert len(ids) == 3 and all(re.fullmatch("[0-9a-f]{32}", id) for id in ids)
    assert server.http.get("/health", headers={"X-Request-Id": "own"}).headers["X-Request-Id"] == "own"


def test_tokenize_keeps_to_its_limit(server):
    assert (
        len(toy_model.make_tokenizer().encode("1" * 49).ids)
        == server.post("/tokenize", prompt="1" * 49)["count"]
        == 50
    )
    for text in ("1" * 50, "1" * 10**6):
        for body in ({"prompt": text}, {"messages": [{"role": "user", "content": text}]}):
            error = refusal(server, "/tokenize", **body)
            assert error["param"] == "input_tokens" and "maximum context length" in error["message"]
    assert server.complete("1" * 60, max_tokens=1)


def test_errors_have_the_words_that_clients_look_for(server):
    assert refusal(server, "/v1/messages", 404, model="other")["type"] == "not_found_error"
    error = refusal(server, CHAT, 404, model="other")
    assert error["type"] == "NotFoundError" and "The model `other` does not exist." in error["message"]
    assert refusal(server, CHAT, 404, model="你" * 999)["param"] == "model"
    assert "must be provided and non-empty" in refusal(server, COMPLETIONS)["message"]
    assert "less_than_equal" in refusal(server, COMPLETIONS, prompt="a", seed=2**63)["message"]
    for path, body in ((COMPLETIONS, {"prompt": "a"}), (CHAT, {"messages": CONVERSATIONS[0]})):
        assert (
            refusal(server, path, **body, stream_options={"include_usage": True})["param"] == "stream_options"
        )
    biases = {"one": 1, "5": 1, "-2": 1} | {"x" * 50 + str(i): 1 for i in range(99)}
    assert "not 'one', '-2', 'xx" in refusal(server, COMPLETIONS, prompt="a", logit_bias=biases)["message"]


def test_a_reply_reports_its_times(server):
    start = time.monotonic()
    times = server.complete("a", max_tokens=41, ignore_eos=True)["metrics"]
    waited = 1e3 * (time.monotonic() - start)
    parts = [times[key] for key in ("queue_time_ms", "time_to_first_token_ms", "generation_time_ms")]
    assert min(parts) >= 0 and sum(parts) < waited and times["time_to_first_content_token_ms"] is None
    assert times["mean_itl_ms"] == pytest.approx(parts[2] / 40, abs=1e-3)
    assert times["tokens_per_second"] == pytest.approx(41e3 / sum(parts[1:]), rel=0.02)
    assert "metrics" not in server.complete("a", n=2)

    def streamed(**fields):
        body = {"messages": CONVERSATIONS[0], "stream": True, "stream_options": {"include_usage": True}}
        letter = toy_model.make_tokenizer().token_to_id("a")
        events = server.http.post(
            CHAT, json=body | {"max_tokens": 1, "allowed_token_ids": [letter]} | fields
        ).text
        assert events.count('"metrics"') == 1
        return json.loads(re.findall(r"^data: (\{.*)", events, re.MULTILINE)[-1])["metrics"]

    times = streamed()
    assert (
        times["time_to_first_content_token_ms"] == times["time_to_first_token_ms"]
        and "mean_itl_ms" not in times
    )
    assert "time_to_first_content_token_ms" not in streamed(allowed_token_ids=[toy_model.EOS])


def test_generate_answers_a_rendered_chat_as_chat_does(server):
    fields = {"seed": 3, "max_tokens": 9, "frequency_penalty": 2, "logprobs": True, "top_logprobs": 2, "n": 2}
    chat = server.post(CHAT, messages=CONVERSATIONS[0], return_token_ids=True, **fields)
    rendered = server.post(f"{CHAT}/render", messages=CONVERSATIONS[0], **fields)
    ids, text = (server.post(GENERATE, **rendered, output_mode=mode) for mode in ("tokens", "text"))
    assert (
        ids["request_id"] == f"generate-tokens-{rendered['request_id']}" and ids["prompt_token_ids"] is None
    )
    for expected, as_ids, as_text in zip(chat["choices"], ids["choices"], text["choices"], strict=True):
        assert as_ids["token_ids"] == as_text["token_ids"] == expected["token_ids"]
        assert as_text["text"] == expected["message"]["content"] and "text" not in as_ids
        for own, chats in zip(as_ids["logprobs"]["content"], expected["logprobs"]["content"], strict=True):
            assert own["top_logprobs"][1]["rank"] == 2
            assert own["logprob"] == pytest.approx(chats["logprob"], abs=1e-4)
    events = server.http.post(GENERATE, json=rendered | {"stream": True}).text
    chunks = [json.loads(data)["choices"][0] for data in re.findall(r"^data: (\{.*)", events, re.MULTILINE)]
    assert [t for chunk in chunks if chunk["index"] for t in chunk["token_ids"]] == ids["choices"][1][
        "token_ids"
    ]
    for field, value in [("token_ids", []), ("sampling_params", None), ("output_mode", "derender")]:
        assert refusal(server, GENERATE, **rendered | {field: value})["param"] == field


def test_a_request_brings_its_template_only_if_trusted(server):
    template = "{% for d in documents %}[{{ d.text }}]{% endfor %}{{ messages[0].content }}!"
    body = {"messages": CONVERSATIONS[0], "documents": [{"text": "a"}], "chat_template": template}
    assert server.post(CHAT, **body, **GREEDY, return_prompt_text=True)["prompt_text"] == "[a]The quick fox!"
    assert refusal(server, CHAT, **body | {"chat_template": "{% if"})["param"] == "chat_template"
    options = {"chat_template_kwargs": {"padding": False}}
    assert refusal(server, "/tokenize", **body | options)["param"] == "chat_template_kwargs"


def test_the_limit_on_prompts(server):
    assert "at most 3 items" in refusal(server, BATCH, messages=2 * CONVERSATIONS)["message"]
    assert refusal(server, COMPLETIONS, prompt=[*"abcd"])["param"] == "prompt"


def test_usage_counts_what_entered_the_cache(server):
    first, again = (
        server.post(CHAT, messages=CONVERSATIONS[1], cache_salt="new", **GREEDY) for _ in range(2)
    )
    count = first["usage"]["prompt_tokens"]
    assert first["usage"]["prompt_tokens_details"] == {"cached_tokens": 0, "created_cache_tokens": count}
    assert again["usage"]["prompt_tokens_details"] == {"cached_tokens": count - 1, "created_cache_tokens": 1}


def test_a_text_is_echoed_as_ids_on_request(server):
    fields = {"return_token_ids": True, "logprobs": 0, "seed": 1, "max_tokens": 4}
    plain, echoed = (server.complete("a dog", echo=echo, **fields)["choices"][0] for echo in (False, True))
    assert (echoed["text"], echoed["logprobs"]["tokens"]) == (plain["text"], plain["logprobs"]["tokens"])


def test_token_strings_are_spelled_as_in_the_vocabulary(server):
    for text in ("".join(map(chr, range(first, first + 20))) for first in range(0, 260, 20)):
        reply = server.post("/tokenize", prompt=text + "你<|end|>", return_token_strs=True)
        assert reply["token_strs"] == toy_model.make_tokenizer().encode(text + "你<|end|>").tokens
