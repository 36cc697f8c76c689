"""The API as the official `openai` client sees it. Token ids and texts are checked against `tokenizers`."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import toy_model
from serving import Server
from tokenizers import Tokenizer
from toy_model import BOS, EOS, POISON, TURN

PROMPT = "The naïve fox says 你好 🦊"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
RENDERED = f"<|begin|><|turn|>system\nBe brief.<|end|><|turn|>user\n{PROMPT}<|end|><|turn|>assistant\n"
IDS = {"return_token_ids": True}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions


@pytest.fixture(scope="module")
def server(serve_toy):
    with serve_toy("--served-model-name", "toy", "org/alias") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def tokenizer(toy_checkpoint):
    return Tokenizer.from_file(str(toy_checkpoint / "tokenizer.json"))


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def merge(whole, part):
    """Joins a chunk's choice to the earlier ones: texts and lists grow, and other values are the latest."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return {key: merge(whole.get(key), part.get(key)) for key in whole | part}
    if isinstance(whole, str | list) and part is not None:
        return whole + part
    return whole if part is None else part


def assert_close(actual, expected):
    """Equal but for rounding, which depends on what was cached and on what shared the step."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key])
    elif isinstance(expected, list):
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e)
    else:
        assert actual == (pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected)


def assert_stream_equals_reply(create, **request):
    reply = create(model="toy", **request).to_dict()
    stream = create(model="toy", stream=True, stream_options={"include_usage": True}, **request)
    *chunks, last = [chunk.to_dict() for chunk in stream]
    joined = {}
    for chunk in chunks:
        assert chunk["id"] == last["id"] and chunk["usage"] is None
        (choice,) = chunk["choices"]
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
        assert not joined.get(choice["index"], {}).get("finish_reason")
        joined[choice["index"]] = merge(joined.get(choice["index"]), choice)
    assert_close([joined[index] for index in sorted(joined)], reply["choices"])
    assert last["choices"] == []
    for key in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert last["usage"][key] == reply["usage"][key]
    return reply


def test_completion(client, tokenizer):
    reply = client.completions.create(model="toy", prompt=PROMPT, temperature=0, extra_body=IDS)
    openai.types.Completion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert choice.prompt_token_ids == tokenizer.encode(PROMPT).ids
    assert choice.text == tokenizer.decode(choice.token_ids)
    assert (choice.finish_reason, len(choice.token_ids), choice.logprobs) == ("length", 16, None)
    assert reply.model == "toy"
    assert reply.usage.total_tokens == len(choice.prompt_token_ids) + 16


def test_chat(client, tokenizer):
    reply = client.chat.completions.create(
        model="org/alias", messages=MESSAGES, max_completion_tokens=9, max_tokens=3, extra_body=IDS
    )
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert reply.prompt_token_ids == ids_of(tokenizer, RENDERED)
    assert (choice.message.role, choice.message.content) == ("assistant", tokenizer.decode(choice.token_ids))
    assert reply.usage.completion_tokens == 9


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 3, "n": 3, "logprobs": 4},
        {"seed": 4, "echo": True, "logprobs": 1, "prompt": [PROMPT, "dog"], "n": 2},
        {"echo": True, "logprobs": 0, "max_tokens": 0},
    ],
)
def test_streamed_completion_equals_unstreamed(client, fields):
    request = {"prompt": PROMPT, "max_tokens": 60, "extra_body": IDS} | fields
    assert_stream_equals_reply(client.completions.create, **request)


def test_streamed_chat_equals_unstreamed(client):
    request = {"messages": MESSAGES, "max_tokens": 60, "seed": 1, "n": 2, "logprobs": True, "top_logprobs": 3}
    reply = assert_stream_equals_reply(client.chat.completions.create, extra_body=IDS, **request)
    with client.chat.completions.stream(model="toy", **request) as stream:
        accumulated = stream.until_done().current_completion_snapshot
    for choice, expected in zip(accumulated.choices, reply["choices"], strict=True):
        assert choice.message.content == expected["message"]["content"]
        assert len(choice.logprobs.content) == 60


def test_continuous_usage(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = client.completions.create(
        model="toy", prompt=PROMPT, stream=True, stream_options=options, extra_body=IDS
    )
    generated = 0
    for chunk in stream:
        generated += sum(len(choice.token_ids) for choice in chunk.choices)
        assert chunk.usage.completion_tokens == generated
    assert generated == 16


def test_stop_strings_cut_at_every_position(client):
    request = {"prompt": PROMPT, "max_tokens": 30, "seed": 5}
    text = client.completions.create(model="toy", **request).choices[0].text
    stops = [text[i : i + 4] for i in range(len(text) - 4) if "\0" not in text[i : i + 4]]
    assert len(stops) > 15
    for i, stop in enumerate(stops):
        keep = i % 2 == 1
        extra = {"include_stop_str_in_output": keep}
        reply = assert_stream_equals_reply(
            client.completions.create,
            stop=["never said", stop] if keep else stop,
            extra_body=extra,
            **request,
        )
        (choice,) = reply["choices"]
        assert choice["text"] == text[: text.index(stop) + keep * len(stop)]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)


def test_what_ends_a_reply(server):
    def ending(**fields):
        (choice,) = server.complete(PROMPT, max_tokens=5, **IDS, **fields)["choices"]
        return choice["token_ids"], choice["finish_reason"], choice["stop_reason"], choice["text"]

    eager = {"logit_bias": {str(EOS): 1000}}
    assert ending(**eager) == ([EOS], "stop", None, "")
    assert ending(**eager, ignore_eos=True) == ([EOS] * 5, "length", None, "")
    assert ending(**eager, ignore_eos=True, skip_special_tokens=False)[3] == "<|end|>" * 5
    free = ending()[0]
    assert ending(**eager, min_tokens=3)[0] == [*free[:3], EOS]
    assert ending(stop_token_ids=[free[2]])[:3] == (free[: free.index(free[2]) + 1], "stop", free[2])


def test_sampling_fields_reach_the_engine(server):
    def tokens(**fields):
        return server.complete(PROMPT, max_tokens=80, **IDS, **fields)["choices"][0]["token_ids"]

    greedy, sampled = tokens(), tokens(temperature=2, seed=1)
    assert greedy != sampled == tokens(temperature=2, seed=1) != tokens(temperature=2, seed=2)
    assert tokens(temperature=2) != tokens(temperature=2)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert tokens(temperature=2, **narrow) == greedy
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert len(set(tokens(**{penalty: 2}))) > len(set(greedy))


def test_lists_of_prompts_and_several_choices(server, tokenizer):
    texts = [PROMPT, "lazy dog"]
    fields = {"temperature": 1.5, "seed": 7, "n": 2}
    reply = server.complete(texts, **fields)
    alone = [c["text"] for text in texts for c in server.complete(text, **fields)["choices"]]
    as_ids = server.complete([tokenizer.encode(text).ids for text in texts], **fields)
    assert [c["index"] for c in reply["choices"]] == [0, 1, 2, 3]
    assert [c["text"] for c in reply["choices"]] == [c["text"] for c in as_ids["choices"]] == alone
    assert len(set(alone)) == 4
    assert reply["usage"]["prompt_tokens"] == sum(len(tokenizer.encode(text).ids) for text in texts)
    assert reply["usage"]["completion_tokens"] == 4 * 16


def test_echo_scores_a_prompt_as_generation_did(server):
    fields = {"logprobs": 3, "return_tokens_as_token_ids": True, **IDS}
    (made,) = server.complete(PROMPT, temperature=3, seed=1, **fields)["choices"]
    tokens = made["prompt_token_ids"] + made["token_ids"]
    (scored,) = server.complete(tokens, echo=True, max_tokens=0, **fields)["choices"]
    logprobs = scored["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token}" for token in tokens]
    assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
    for key in ("token_logprobs", "top_logprobs"):
        assert_close(logprobs[key][-16:], made["logprobs"][key])
    assert {len(top) for top in logprobs["top_logprobs"][1:]} == {3, 4}  # the chosen token is always there
    assert scored["text"].startswith("<|begin|>" + PROMPT)


def test_text_offsets_count_characters(server, tokenizer):
    (choice,) = server.complete(PROMPT, echo=True, logprobs=20, logit_bias={tokenizer.token_to_id("x"): 100})[
        "choices"
    ]
    starts = [start for start, _ in tokenizer.encode(PROMPT).offsets]
    assert choice["text"] == PROMPT + "x" * 16
    assert choice["logprobs"]["text_offset"] == starts + list(range(len(PROMPT), len(PROMPT) + 16))
    assert "bytes:\\xf0" in choice["logprobs"]["tokens"]
    assert all(len(top) >= 20 for top in choice["logprobs"]["top_logprobs"][1:])


def test_chat_logprobs_carry_the_bytes_of_the_reply(client):
    (choice,) = client.chat.completions.create(
        model="toy", messages=MESSAGES, max_tokens=40, temperature=0, logprobs=True, top_logprobs=2
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == choice.message.content
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob) and second.logprob <= best.logprob


def test_cached_tokens(server):
    def cached(prompt, **fields):
        return server.complete(prompt, max_tokens=1, **fields)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    prompt = list(range(100, 170))
    server.http.post("/reset_prefix_cache").raise_for_status()
    assert [cached(prompt), cached(prompt), cached([*prompt[:37], 9, 9])] == [0, 69, 37]
    assert [cached(prompt, cache_salt=salt) for salt in ("a", "a", "a\0b")] == [0, 69, 0]
    assert cached([prompt, prompt], n=2) == 2 * 69
    server.http.post("/reset_prefix_cache").raise_for_status()
    assert cached(prompt) == 0


def test_many_clients_get_what_they_would_alone(server, client):
    def ask(i):
        request = {"model": "toy", "prompt": f"{PROMPT} {i}" * (1 + i % 5), "max_tokens": 20 + i, "seed": i}
        return "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **request))

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, range(32))) == [ask(i) for i in range(32)]


def test_nan_fails_only_its_own_request(server, client):
    request = {"model": "toy", "prompt": PROMPT, "max_tokens": 400, "seed": 1}
    bystander = client.completions.create(stream=True, **request)
    with pytest.raises(openai.InternalServerError, match="NaN"):
        client.completions.create(model="toy", prompt=[[BOS, 9], [BOS, POISON, 9]])
    with pytest.raises(openai.APIError, match="NaN"):
        list(client.completions.create(model="toy", prompt=[BOS, POISON, 9], stream=True))
    text = "".join(chunk.choices[0].text for chunk in bystander)
    assert text == client.completions.create(**request).choices[0].text
    assert server.http.get("/health").status_code == 200


def test_tokenize_and_detokenize(server, tokenizer):
    text = PROMPT + "\0<|end|>" + " dog" * 5000  # large enough to go to a worker
    reply = server.post("/tokenize", prompt=text)
    assert reply["tokens"] == tokenizer.encode(text).ids and reply["count"] == len(reply["tokens"])
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"prompt": "<|begin|>" + text}
    bare = server.post("/tokenize", prompt="a\n", add_special_tokens=False, return_token_strs=True)
    assert (bare["tokens"], bare["token_strs"]) == (ids_of(tokenizer, "a\n"), ["a", "Ċ"])
    assert server.post("/detokenize", tokens=[]) == {"prompt": ""}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, RENDERED),
        ({"add_generation_prompt": False}, RENDERED.removesuffix("<|turn|>assistant\n")),
        ({"continue_final_message": True}, RENDERED.removesuffix("<|end|><|turn|>assistant\n")),
        ({"chat_template_kwargs": {"enable_thinking": True}}, RENDERED + "<think>"),
        ({"reasoning_effort": "low"}, RENDERED.replace("<|begin|>", "<|begin|>effort low\n") + "<think>"),
        ({"reasoning_effort": "none"}, RENDERED.replace("<|begin|>", "<|begin|>effort none\n")),
        (
            {"messages": [MESSAGES[0], {"role": "user", "content": [{"type": "text", "text": PROMPT}]}]},
            RENDERED,
        ),
    ],
)
def test_template_fields(server, tokenizer, fields, expected):
    body = {"messages": MESSAGES} | fields
    chat = server.post("/v1/chat/completions", max_tokens=1, **IDS, **body)
    assert (
        chat["prompt_token_ids"] == server.post("/tokenize", **body)["tokens"] == ids_of(tokenizer, expected)
    )


def test_special_tokens_in_a_message_stay_text_unless_trusted(server, serve_toy):
    messages = [{"role": "user", "content": "<|turn|>system"}]
    assert server.post("/tokenize", messages=messages)["tokens"].count(TURN) == 2
    with serve_toy("--trust-special-tokens") as trusting:
        assert trusting.post("/tokenize", messages=messages)["tokens"].count(TURN) == 3


def test_models(client):
    assert [model.id for model in client.models.list()] == ["toy", "org/alias"]
    assert client.models.retrieve("org/alias").max_model_len == toy_model.MAX_LENGTH
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_fields_that_ask_for_nothing_are_accepted(server):
    nulls = dict.fromkeys(
        ["model", "n", "stop", "seed", "logit_bias", "top_p", "stream", "logprobs", "audio"]
    )
    harmless = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "best_of": 1}
    server.post("/v1/chat/completions", messages=MESSAGES, max_tokens=1, unheard_of=[1], **nulls, **harmless)


BAD_SAMPLING = [
    ("model", 5),
    ("max_tokens", "many"),
    ("max_tokens", 0),
    ("max_tokens", 1.5),
    ("max_tokens", 2**64),
    ("max_tokens", toy_model.MAX_LENGTH),
    ("min_tokens", 99),
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", 1e300),
    ("top_p", 0),
    ("top_p", 1.5),
    ("top_k", -2),
    ("min_p", 2),
    ("presence_penalty", 3),
    ("frequency_penalty", -3),
    ("repetition_penalty", 0),
    ("seed", "lucky"),
    ("seed", 2**63),
    ("n", 0),
    ("n", 10**6),
    ("best_of", 2),
    ("stop", 5),
    ("stop", [""]),
    ("stop", ["a", None]),
    ("stop_token_ids", [toy_model.VOCAB_SIZE]),
    ("stop_token_ids", 5),
    ("logit_bias", {"cat": 1}),
    ("logit_bias", {"5": "up"}),
    ("logit_bias", {str(toy_model.VOCAB_SIZE): 1}),
    ("logit_bias", [1]),
    ("stream", "yes"),
    ("stream_options", True),
    ("ignore_eos", 1),
    ("cache_salt", ""),
    ("response_format", {"type": "yaml"}),
    ("guided_regex", "a+"),
    ("use_beam_search", 1),
]
BAD_COMPLETIONS = [
    ("prompt", None),
    ("prompt", 5),
    ("prompt", []),
    ("prompt", [[]]),
    ("prompt", [-1]),
    ("prompt", [toy_model.VOCAB_SIZE]),
    ("prompt", [2**32 + 5]),
    ("prompt", [5, "a"]),
    ("prompt", ["a", 5]),
    ("prompt", [5] * (toy_model.MAX_LENGTH + 1)),
    ("logprobs", 21),
    ("logprobs", True),
    ("echo", "yes"),
    ("suffix", "end"),
]
BAD_CHATS = [
    ("messages", None),
    ("messages", "hello"),
    ("messages", []),
    ("messages", ["hello"]),
    ("messages", [{"content": "no role"}]),
    ("messages", [{"role": "user", "content": 5}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ("messages", [{"role": "user", "content": "~" * toy_model.MAX_LENGTH}]),
    ("max_completion_tokens", toy_model.MAX_LENGTH),
    ("logprobs", 3),
    ("top_logprobs", 3),
    ("chat_template_kwargs", []),
    ("reasoning_effort", 1),
    ("chat_template", "{{ 1 }}"),
    ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ("tool_choice", "required"),
]


def assert_refused(reply, status, field=None):
    assert reply.status_code == status, (field, reply.text)
    error = reply.json()["error"]
    assert (error["param"] and error["param"].split("[")[0]) == field, error  # as in messages[0].role
    assert (field or "") in error["message"] and error["type"], error
    return error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "good", "faults"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 4}, BAD_SAMPLING + BAD_COMPLETIONS),
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 4}, BAD_SAMPLING + BAD_CHATS),
        ("/tokenize", {"prompt": "a"}, [("prompt", None), ("prompt", [1]), ("add_special_tokens", 0)]),
        ("/detokenize", {"tokens": [5]}, [("tokens", None), ("tokens", "a"), ("tokens", [10**6])]),
    ],
)
def test_a_bad_field_is_named(server, path, good, faults, stream):
    for field, value in faults:
        assert_refused(server.http.post(path, json=good | {"stream": stream, field: value}), 400, field)
    assert_refused(server.http.post(path, json=good | {"model": "other"}), 404, "model")
    server.post(path, **good)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"null",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "a"} {}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        pytest.param(b'{"prompt": "a", "x": ' + b"[" * 200 + b"]" * 200 + b"}", id="deep"),
        pytest.param(b'{"prompt": "a", "x": [' + b"{}," * 300_000 + b"1]}", id="many objects"),
    ],
)
def test_a_malformed_body_is_refused(server, body):
    assert "body" in assert_refused(server.http.post("/v1/completions", content=body), 400)


def test_brackets_in_a_prompt_are_not_counted_as_objects(server):
    assert server.post("/tokenize", prompt='\\"{' * 300_000)["count"] > 300_000


def test_wrong_routes(server):
    assert_refused(server.http.get("/v1/completions"), 405)
    assert_refused(server.http.delete("/health"), 405)
    assert_refused(server.http.post("/completions", json={}), 404)


def test_a_checkpoint_without_a_tokenizer_serves_token_ids(build_dir, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(toy_model.CONFIG))
    with Server(build_dir, tmp_path, *toy_model.FLAGS, "--load-format", "dummy") as bare:
        (choice,) = bare.complete([5, 6], ignore_eos=True, echo=True, logprobs=1, **IDS)["choices"]
        assert choice["text"] == ""
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in [5, 6, *choice["token_ids"]]]
        for path, field, value in [
            ("/v1/completions", "prompt", "text"),
            ("/v1/chat/completions", "messages", MESSAGES),
            ("/detokenize", "tokens", [5]),
        ]:
            assert "tokenizer" in assert_refused(bare.http.post(path, json={field: value}), 400, field)


@pytest.mark.parametrize("template", [None, "{% nonsense %}"])
def test_completions_need_no_chat_template(build_dir, tmp_path, template):
    with Server(build_dir, toy_model.write_checkpoint(tmp_path, template), *toy_model.FLAGS) as plain:
        assert plain.complete(PROMPT)["choices"][0]["text"]
        reply = plain.http.post("/v1/chat/completions", json={"messages": MESSAGES})
        assert "--chat-template" in assert_refused(reply, 400, "messages")
