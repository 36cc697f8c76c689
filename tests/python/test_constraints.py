"""Constrained decoding. The toy model writes gibberish, so only the masks give its replies a form, and
`jsonschema` judges them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import anthropic
import pydantic
import pytest
import toy_model
from reply_cases import QUESTION
from schema_cases import (
    INTEGER,
    LIST,
    TEXT,
    TREE,
    WEARING,
    WRITTEN,
    json_schema,
    random_schema,
    record,
    validator,
)

CHAT = "/v1/chat/completions"
NGRAM = json.dumps(
    {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
)
NO_REASONING = ["--reasoning-parser", "none"]  # the toy would open it and never find the end
TOKENIZER = toy_model.make_tokenizer()
# Hot enough to try every corner, and with a leaning to close what is open.
CLOSERS = {TOKENIZER.token_to_id(c): bias for c, bias in {'"': 100, "]": 50, "}": 50, ",": 20}.items()}
WILD = {"temperature": 30, "max_tokens": 2000, "logit_bias": CLOSERS}


def generate(server, seed, schema):
    fields = {"messages": QUESTION, "seed": seed, "response_format": json_schema(schema), **WILD}
    (choice,) = server.post(CHAT, **fields)["choices"]
    assert choice["finish_reason"] == "stop", (schema, choice)
    return choice["message"]["content"]


def generate_all(server, schemas):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda seed: generate(server, seed, schemas[seed]), range(len(schemas))))


@pytest.fixture(scope="module")
def server(serve_toy):
    with serve_toy("--served-model-name", "toy", *NO_REASONING) as running:
        yield running


def test_500_generations_validate_and_drafting_changes_none(server, serve_toy):
    random = Random(0)
    schemas = [*WRITTEN, *WRITTEN]
    schemas += [random_schema(random) for _ in range(500 - len(schemas))]
    replies = generate_all(server, schemas)
    for schema, reply in zip(schemas, replies, strict=True):
        validator(schema).validate(json.loads(reply))
    assert len(set(replies)) > 300
    with serve_toy("--speculative-config", NGRAM, *NO_REASONING) as drafting:
        assert generate_all(drafting, schemas) == replies
        accepted = drafting.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < drafting.metric("vllm:spec_decode_num_draft_tokens_total")


def test_an_ambiguous_schema_fails_only_its_own_request(server):
    expected = generate(server, 0, TREE)
    with ThreadPoolExecutor(2) as pool:
        beside = pool.submit(generate, server, 0, TREE)
        reply = server.http.post(CHAT, json={"messages": QUESTION, "response_format": json_schema(WEARING)})
    assert reply.status_code == 400 and "too many ways" in reply.json()["error"]["message"]
    assert beside.result() == expected


def test_costly_replies_to_one_request_take_turns(server):
    """All their masks in one step would hold up every other request."""
    schema = {"anyOf": [record(**{f"key{n}": INTEGER | {"minimum": 0, "maximum": 9}}) for n in range(3000)]}
    fields = {"messages": QUESTION, "response_format": json_schema(schema), "temperature": 30}
    before = server.metric("vllm:num_preemptions_total")
    texts = [choice["message"]["content"] for choice in server.post(CHAT, n=96, seed=0, **fields)["choices"]]
    assert server.metric("vllm:num_preemptions_total") > before
    assert all(re.fullmatch(r'\s*\{\s*"key\d+": ?\d\s*\}', text) for text in texts)
    assert texts[-1] == server.post(CHAT, seed=95, **fields)["choices"][0]["message"]["content"]


@pytest.mark.device
@pytest.mark.parametrize("verification", ["standard", "block"])
def test_drafts_sampled_at_random(serve, toy_checkpoint, verification):
    config = {"method": "draft_model", "model": str(toy_checkpoint), "num_speculative_tokens": 3}
    config |= {"draft_sample_method": "probabilistic", "rejection_sample_method": verification}
    schemas = [LIST, TREE, TEXT | {"maxLength": 30}] * 5
    flags = [
        "--load-format",
        "dummy",
        "--max-model-len",
        4096,
        *NO_REASONING,
    ]  # the toy's own can propose its NaN token
    with serve(toy_checkpoint, "--speculative-config", json.dumps(config), *flags) as drafting:
        for schema, reply in zip(schemas, generate_all(drafting, schemas), strict=True):
            validator(schema).validate(json.loads(reply))
        assert drafting.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.device
def test_preemption_and_free_neighbours_change_nothing(serve, toy_checkpoint):
    def ask(seed):
        form = {"response_format": json_schema(LIST)} if seed % 2 else {}
        return small.complete("Hi", seed=seed, temperature=3, max_tokens=250, **form)["choices"][0]["text"]

    with serve(toy_checkpoint, "--max-model-len", 256, "--kv-cache-memory-bytes", 256 << 10) as small:
        alone = [*map(ask, range(12))]
        with ThreadPoolExecutor(12) as pool:
            assert [*pool.map(ask, range(12))] == alone
        assert small.metric("vllm:num_preemptions_total") > 0


@pytest.mark.device
@pytest.mark.parametrize("layout", ["-tp 2", "-pp 3"])
def test_masks_reach_every_rank(serve, toy_checkpoint, layout):
    flags = ["--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 3}', "--max-model-len", 4096]
    schemas = [LIST, TEXT | {"maxLength": 30}] * 3
    with serve(toy_checkpoint, *layout.split(), "--threads", 1, *flags, *NO_REASONING) as ranks:
        for schema, reply in zip(schemas, generate_all(ranks, schemas), strict=True):
            validator(schema).validate(json.loads(reply))


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    age: int | None = pydantic.Field(ge=0, le=30)


def test_every_route_through_its_client(server):
    client, common = server.client(), {"model": "toy", "extra_body": {"seed": 1, "max_tokens": 500}}
    reply = client.chat.completions.parse(messages=QUESTION, response_format=Pet, n=3, **common)
    assert all(isinstance(choice.message.parsed, Pet) for choice in reply.choices)
    with client.chat.completions.stream(messages=QUESTION, response_format=Pet, **common) as events:
        assert events.get_final_completion().choices[0].message.parsed == reply.choices[0].message.parsed
    assert isinstance(client.responses.parse(input="Hi", text_format=Pet, **common).output_parsed, Pet)
    text = server.complete("Hi", response_format={"type": "json_object"}, seed=1, **WILD)["choices"][0][
        "text"
    ]
    assert isinstance(json.loads(text), dict)
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", http_client=transport) as claude:
        output = {"format": {"type": "json_schema", "schema": Pet.model_json_schema()}}
        message = claude.messages.create(messages=QUESTION, max_tokens=500, output_config=output, **common)
    Pet.model_validate_json(message.content[0].text)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": json_schema({"contains": {}})}, "response_format", "'contains'"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "only one"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "lacks a ')'"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs", "empty"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs", "'grammar'"),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "-1"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "'schema'"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos", "constrained"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 2}, "min_tokens", "constrained"),
        ({"tool_choice": "required"}, "tool_choice", "'tools'"),
    ],
)
def test_refused_requests(server, fields, param, words):
    reply = server.http.post(CHAT, json={"messages": QUESTION, **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_structured_outputs(server, path):
    def texts(**form):
        reply = server.post(
            path, messages=QUESTION, prompt="Hi", n=8, seed=0, structured_outputs=form, **WILD
        )
        assert all(choice["finish_reason"] == "stop" for choice in reply["choices"])
        return [
            choice["message"]["content"] if path == CHAT else choice["text"] for choice in reply["choices"]
        ]

    choices = ["yes", "yes, <sir>\n", "não"]
    assert len(set(texts(choice=choices))) > 1 and set(texts(choice=choices)) <= set(choices)
    for pattern in (r"\d{3}-[a-c]{1,4}|no", r'(?!a)[a-z]"<\n'):
        assert all(re.fullmatch(pattern, text) for text in texts(regex=pattern))
    for schema in (LIST, json.dumps(LIST)):
        assert all(validator(LIST).is_valid(json.loads(text)) for text in texts(json=schema))
