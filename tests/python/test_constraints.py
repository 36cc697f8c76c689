"""Constrained decoding. The toy model writes gibberish, so only the masks give its replies a form, and
`jsonschema` judges them."""

import base64
import itertools
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from random import Random

import anthropic
import pydantic
import pytest
import toy_model
from jsonschema import Draft202012Validator
from reply_cases import OWN, QUESTION
from schema_cases import (
    INTEGER,
    KEYWORD_CASES,
    PATTERNS,
    PETS,
    TEXT,
    TREE,
    WRITTEN,
    Everything,
    random_bounds,
    random_combination,
    random_schema,
    record,
)
from serving import Server
from tokenizers import AddedToken

CHAT = "/v1/chat/completions"
NGRAM = json.dumps(
    {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
)
NO_REASONING = ["--reasoning-parser", "none"]  # the toy would open it and never find the end
TOKENIZER = toy_model.make_tokenizer()
# Hot enough to try every corner, and with a leaning to close what is open.
CLOSERS = {TOKENIZER.token_to_id(c): bias for c, bias in {'"': 100, "]": 50, "}": 50, ",": 20}.items()}
WILD = {"temperature": 30, "max_tokens": 2000, "logit_bias": CLOSERS}


def validator(schema):
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


# The masks, without a model.


@pytest.fixture(scope="module")
def follow(build_dir, toy_checkpoint):
    def run(schema, texts, folder=toy_checkpoint, **more):
        lines = "".join(json.dumps({"schema": schema, "text": text, **more}) + "\n" for text in texts)
        command = [build_dir / "tests" / "constraint_driver", folder]
        output = subprocess.run(command, input=lines, text=True, capture_output=True, check=True).stdout
        return [json.loads(line) for line in output.splitlines()]

    return run


def check_agreement(follow, schema, texts, ensure_valid=True):
    """The masks allow exactly those of the texts that are valid."""

    def is_valid(text):
        try:
            return validator(schema).is_valid(json.loads(text))
        except ValueError:
            return False

    results = follow(schema, texts)
    assert not any(result["error"] for result in results)
    allowed = [text for text, result in zip(texts, results, strict=True) if result["allowed"]]
    assert allowed == [*filter(is_valid, texts)], schema
    assert allowed or not ensure_valid


def test_json_syntax(follow):
    value = {"a": [1, -0.5, 1e-07, True, None, {}, []], "é": 'x"\\\n\x01 🦊<'}
    texts = [
        json.dumps(value, **style) for style in ({}, {"indent": 4}, {"indent": "\t"}, {"ensure_ascii": False})
    ]
    texts += [texts[0][:-1], "{,}", "[1,]", "01", "1.", "-", '"\n"', r'"\x"', r'"\/"', "tru", "", "1 2"]
    check_agreement(follow, {}, texts)
    never = ["[" + " " * 50 + "]", "1\n", r'"\ud800"', r'"\u0000"', '"<|turn|>"']
    assert not any(result["allowed"] for result in follow({}, never))


def test_ranges_are_exact(follow):
    random = Random(0)
    for kind in ["integer", "number"] * 15:
        bounds = random_bounds(random, kind)
        near = [0, 7, *(round(b) + d for b in bounds.values() for d in (-10, -1, 0, 1, 10))]
        if kind == "number":
            near += [round(b + d, 9) for b in bounds.values() for d in (-0.3, -1e-3, 0, 1e-3, 0.3)]
        texts = [str(n) for n in near if "e" not in str(n) and str(n) != "-0.0"]
        check_agreement(follow, {"type": kind} | bounds, texts, ensure_valid=False)


def test_patterns_and_lengths_are_exact(follow):
    random = Random(0)
    words = ["AB-123", "AB-123456", "cat", "éé", "", '5"\\\nz', "a.b_c.d", "a..b"]
    words += ["".join(random.choices("abcxy.", k=random.randint(1, 5))) for _ in range(150)] + ["zabbc"]
    texts = [json.dumps(word, ensure_ascii=False) for word in words]
    for pattern in [*PATTERNS, r"(^a|b){2,3}c*|(x+y){1,2}\.?"]:
        ascii_only = [
            text for text in texts if text.isascii() or r"\w" not in pattern
        ]  # Python's \w is wider
        for lengths in ({}, {"minLength": 3, "maxLength": 6}):
            check_agreement(follow, TEXT | {"pattern": pattern} | lengths, ascii_only)
    texts = [
        json.dumps(c * n, ensure_ascii=a)
        for c in ("🦊", " the", "\n")
        for n in range(9)
        for a in (True, False)
    ]
    check_agreement(follow, TEXT | {"minLength": 2, "maxLength": 8}, texts)


def test_masks_derived_from_alike_states_are_exact(follow, tmp_path):
    """Only costly masks are kept and derived from, so this needs more tokens than the toy has."""
    words = ["".join(letters) for size in (2, 3, 4) for letters in itertools.product('ab é@."', repeat=size)]
    words += [unit * n + end for unit in ("a", "é", " a") for n in range(5, 40) for end in ("", '"', "@")]
    pieces = [*(bytes([b]) for b in range(256)), *(word.encode() for word in words)]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    text = "ab é.b" * 20
    for more in [
        {"pattern": "^[^@]{1,120}$"},
        {"pattern": "^[^@]{110,130}$"},
        {"pattern": r"^\S.*\S$", "minLength": 50, "maxLength": 121},
        {"pattern": r"^[^ ]+( [^ ]+){0,20}$"},
        {"pattern": "^([^@]{1,120}|[^.]{2,60}@)$"},
        {"pattern": "[a-z]{1,20}", "maxLength": 125},
        {"pattern": ".{1,100}"},
    ]:
        schema = {"items": TEXT | more, "maxItems": 2}
        (result,) = follow(schema, [json.dumps([text] * 2, ensure_ascii=False)], tmp_path, verify=True)
        assert (result["allowed"], result["error"]) == (True, ""), more


def test_objects_and_arrays(follow):
    schema = record(["b"], a=INTEGER, b=INTEGER, bc=INTEGER) | {"additionalProperties": TEXT}
    values = [
        {},
        {"b": 1},
        {"a": 1},
        {"a": 1, "b": 2, "bc": 3},
        {"b": 1, "bc": ""},
        {"b": 1, "bcd": "", "": ""},
    ]
    check_agreement(
        follow, schema, [*map(json.dumps, values), '{"b": 1, "a": ""}', r'{"b": 1, "\u0061": ""}']
    )
    schema = {"prefixItems": [TEXT, TEXT], "items": INTEGER}
    for least, most in [(0, 0), (0, 1), (1, 2), (2, 4), (3, 3)]:
        texts = [json.dumps(["a", "b", 1, 2, 3][:n]) for n in range(6)] + ["[1]", '["a", "b", "c"]']
        check_agreement(follow, schema | {"minItems": least, "maxItems": most}, texts)


def test_large_enums(follow):
    names = [f"city {n}" for n in range(0, 20000, 2)]
    check_agreement(
        follow, {"items": {"enum": names}}, [json.dumps([names[n], f"city {n}"]) for n in (1, 2, 20, 21)]
    )


def test_a_long_reply_outlives_the_states_that_it_made(follow):
    texts = [json.dumps([["fox " * 2500 + end], 1]) for end in ("", "!")]
    check_agreement(follow, {"prefixItems": [{"items": {"maxLength": 10000}}, INTEGER]}, texts)


@pytest.mark.parametrize(("schema", "values"), KEYWORD_CASES)
def test_keywords_allow_exactly_what_is_valid(follow, schema, values):
    check_agreement(follow, schema, [json.dumps(value, ensure_ascii=False) for value in values])


def test_an_item_is_not_repeated_in_another_spelling(follow):
    texts = [
        r'["a", "\u0061"]',
        "[1, 1.0]",
        "[10, 1e1]",
        '[{"a": 1, "b": 2}, {"b":2,\n "a":1}]',
        "[1, true, [1]]",
    ]
    check_agreement(follow, {"uniqueItems": True}, texts)
    check_agreement(follow, {"minProperties": 2}, ['{"a": 1, "a": 2}', '{"a": 1, "ab": {"a": 2}}'])


def test_decimal_multiples_are_exact(follow):
    """jsonschema divides doubles, and so takes 19.99 for no multiple of 0.01."""
    texts = ["19.99", "0.07", "-3", "0.1", "19.995", "0.001", "1e-2"]
    assert [result["allowed"] for result in follow({"multipleOf": 0.01}, texts)] == [True] * 4 + [False] * 3


def random_replies(build_dir, folder, cases):
    """For each (schema, seed), what the driver writes by choosing allowed tokens at random."""
    lines = "".join(json.dumps({"schema": schema, "seed": seed}) + "\n" for schema, seed in cases)
    command = [build_dir / "tests" / "constraint_driver", folder]
    output = subprocess.run(command, input=lines.encode(), capture_output=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_random_replies_end_and_validate(build_dir, toy_checkpoint):
    cases = [(schema, seed) for schema, _ in KEYWORD_CASES for seed in range(8)]
    for (schema, _), reply in zip(cases, random_replies(build_dir, toy_checkpoint, cases), strict=True):
        assert reply["ended"], (schema, reply["error"], reply["text"])
        validator(schema).validate(json.loads(reply["text"]))


def test_random_combinations_are_refused_or_validate(build_dir, toy_checkpoint):
    random = Random(0)
    cases = [(random_combination(random), seed) for seed in range(600)]
    replies = random_replies(build_dir, toy_checkpoint, cases)
    for (schema, _), reply in zip(cases, replies, strict=True):
        assert reply["error"] in ("", "no value satisfies the schema"), schema
        assert not reply.get("ended") or validator(schema).is_valid(json.loads(reply["text"])), (
            schema,
            reply,
        )
    assert sum(reply.get("ended", False) for reply in replies) > 450


def test_pydantics_common_fields(build_dir, toy_checkpoint):
    schema = Everything.model_json_schema()
    for reply in random_replies(build_dir, toy_checkpoint, [(schema, seed) for seed in range(5)]):
        validator(schema).validate(json.loads(reply["text"]))


def test_many_alternatives_are_accepted(follow):
    countries = {"oneOf": [{"const": f"country {n}", "title": str(n)} for n in range(20000)]}
    check_agreement(follow, {"oneOf": countries["oneOf"][:249]}, ['"country 248"', '"country 249"'])
    assert [result["allowed"] for result in follow(countries, ['"country 19999"', '"country"'])] == [
        True,
        False,
    ]
    fields = {name: TEXT for name in ("id", "name", "city", "note", "zip")}
    for keyword in ("anyOf", "oneOf"):
        schema = {"items": {keyword: [record(**fields, kind={"const": n}) for n in range(100)]}}
        values = [[dict.fromkeys(fields, "a é\n") | {"kind": n}] * 20 for n in (99, 100)]
        check_agreement(follow, schema, [json.dumps(value, indent=4) for value in values])


def test_references_that_multiply_cost_no_more_than_their_text(follow):
    definitions = {"a": {"allOf": [{"$ref": "#/$defs/b"}] * 100}, "b": {"enum": [*range(1000)]}}
    schema = {"oneOf": [{"$ref": "#/$defs/a"}] * 240, "$defs": definitions}
    assert follow(schema, ["1"])[0]["error"] == "no value satisfies the schema"
    schema = {"anyOf": schema["oneOf"], "$defs": definitions}
    assert follow(schema, ["999"])[0]["allowed"]


REFUSED = [
    *(({key: {}}, f"'{key}'") for key in ("contains", "unevaluatedItems", "$dynamicRef")),
    *(
        (TEXT | {"pattern": pattern}, "'pattern'")
        for pattern in ("(?<=a)", r"(a)\1", "[a", "a)", "(a{999}){999}")
    ),
    ({"enum": ["a"], "pattern": "(?=a)"}, "look-ahead"),
    ({"enum": ["a"], "pattern": "b"}, "no value"),
    ({"not": {}}, "no value"),
    (record(a=TEXT) | {"minProperties": 2, "additionalProperties": False}, "no value"),
    ({"$ref": "other.json"}, "'$ref'"),
    ({"anyOf": [{"$ref": "#"}, TEXT]}, "refer to itself"),
    ({"type": "text"}, "'type'"),
    ({"minLength": -1}, "'minLength'"),
    (record(a=5), "an object or a boolean"),
    (record(again={"$ref": "#"}), "no value"),
    (INTEGER | {"minimum": 0.2, "maximum": 0.8}, "no value"),
    ({"allOf": [{"anyOf": [{"const": 1}] * 9}] * 9}, "too many"),
    ({"allOf": [{"anyOf": [TEXT] * 9}] * 9}, "too large"),
    ({"not": {"pattern": "a.{40}$"}, "type": "string"}, "too many"),
]


@pytest.mark.parametrize(("schema", "words"), REFUSED)
def test_refusals(follow, schema, words):
    assert words in follow(schema, ["1"])[0]["error"]


def test_readings_that_agree_share_their_work(follow):
    schema = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (1, 2)]}
    check_agreement(follow, schema, ["[" * 40 + "]" * 40, "[[[], [], []]]"])


# No one token of this is too much work, but they all make new states with a thousand readings.
WEARING = {"anyOf": [{"type": "array", "items": {"const": 1}, "minItems": 5000 + n} for n in range(1000)]}


def test_lasting_ambiguity_has_a_limit(follow):
    assert [follow(WEARING, ["[" + "1," * n])[0]["error"][:39] for n in (1, 100)] == [
        "",
        "the schema can be read in too many ways",
    ]


# Generation.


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


LIST = {"type": "array", "items": PETS["definitions"]["cat"], "minItems": 3, "maxItems": 3}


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


# Calls and reasoning.

PARAMETERS = {
    "weather": record(
        ["city", "zip", "days"],
        city=TEXT | {"maxLength": 6},
        zip=TEXT | {"pattern": r"^\d{5}$"},
        unit={"enum": ["°C", "10", None]},
        days=INTEGER | {"minimum": 1, "maximum": 7},
        pets={"type": "array", "items": PETS["definitions"]["dog"], "maxItems": 2},
    ),
    "weather.v2": record([], on={"type": "boolean"}),
    "note": record(text=TEXT),
    # Written bare, v has the type that a later argument decides.
    "pair": {
        "anyOf": [
            record(v=TEXT | {"pattern": "^[1-9]$"}, k={"const": "s"}),
            record(v=INTEGER | {"minimum": 0, "maximum": 9}, k={"const": "i"}),
        ]
    },
    "tag": record(set={"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}),
    # Written bare, these strings look like values that are not allowed.
    "either": {
        "allOf": [
            record(
                n={"anyOf": [TEXT | {"pattern": r"^[1-9]\d$"}, INTEGER | {"minimum": 1, "maximum": 9}]},
                e={"enum": ["1", "true", "[]", 2, False, [0]]},
            )
        ]
    },
}
CLOSING = ["</think>", "</arg_value>", "</parameter>", "</｜DSML｜parameter>", "</｜DSML｜ parameter>"]
CLOSING += ["<|close|>think<|sep|>", "</tool_calls>", "<|close|>argument<|sep|>"]
MARKERS = [*CLOSING, "<tool_call>", "<｜tool▁calls▁begin｜>", "<|tool_calls_section_begin|>", "｜DSML｜"]
MARKERS += ["<|open|>tools<|sep|>", "<tool_calls>"]


def tools(**more):
    return [
        {"type": "function", "function": {"name": n, "parameters": p, **more}} for n, p in PARAMETERS.items()
    ]


@pytest.fixture(scope="module", params=OWN)
def caller(request, build_dir, tmp_path_factory):
    """A toy model in each format of calls, whose markers are special tokens."""
    folder = toy_model.write_checkpoint(tmp_path_factory.mktemp("caller"), OWN[request.param].source)
    tokenizer = toy_model.make_tokenizer()
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(
        json.dumps(toy_model.CONFIG | {"vocab_size": tokenizer.get_vocab_size()})
    )
    with Server(build_dir, folder, *toy_model.FLAGS, "--load-format", "dummy") as running:
        running.bias = {tokenizer.token_to_id(piece): 16 for piece in [*CLOSING, *'"]}']}
        running.opening = {tokenizer.token_to_id(marker): 16 for marker in MARKERS}
        yield running


def ask(caller, bias=(), **fields):
    fields = {"messages": QUESTION, "n": 6, "seed": 0, "temperature": 5, "max_tokens": 2000} | fields
    choices = caller.post(CHAT, logit_bias=caller.bias | dict(bias), **fields)["choices"]
    for choice in choices:
        calls = choice["message"].get("tool_calls") or []
        for call in calls[:-1] if choice["finish_reason"] == "length" else calls:
            validator(PARAMETERS[call["function"]["name"]]).validate(
                json.loads(call["function"]["arguments"])
            )
    return choices


def names(choice):
    return [call["function"]["name"] for call in choice["message"].get("tool_calls") or []]


def test_forced_calls(caller):
    choices = ask(caller, tools=tools(), tool_choice="required", n=4, max_tokens=6000)
    for choice in choices:
        assert names(choice) and choice["finish_reason"] == "tool_calls"
        assert not (choice["message"]["content"] or "").strip()
    for name in PARAMETERS:
        named = {"type": "function", "function": {"name": name}}
        assert all(names(choice) == [name] for choice in ask(caller, tools=tools(), tool_choice=named, n=3))


@pytest.mark.parametrize("caller", ["glm47", "qwen3_coder"], indirect=True)
def test_a_bare_value_takes_the_type_that_later_arguments_demand(caller):
    choices = ask(caller, tools=tools(), tool_choice={"type": "function", "function": {"name": "pair"}}, n=24)
    arguments = [
        json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) for choice in choices
    ]
    assert {(*values, type(values["v"])) for values in arguments} >= {("v", "k", str), ("v", "k", int)}


@pytest.mark.parametrize("caller", ["glm47"], indirect=True)
def test_2000_forced_tools(caller):
    fields = {"id": TEXT | {"format": "uuid"}, "url": TEXT | {"format": "uri"}, "note": TEXT}
    functions = [{"name": f"f{n}", "parameters": record([], **fields)} for n in range(2000)]
    source = [{"type": "function", "function": function} for function in functions]
    reply = caller.http.post(
        CHAT,
        json={
            "messages": QUESTION,
            "tools": source,
            "tool_choice": "required",
            "max_tokens": 40,
            "chat_template_kwargs": {"hide_tools": True},
        },
    )
    assert reply.status_code == 200, reply.text


def test_strict_tools_leave_the_content_free(caller):
    choices = ask(caller, caller.opening, tools=tools(strict=True), max_tokens=400)
    if (
        "deepseek_v32" not in caller.log() and "deepseek_v4" not in caller.log()
    ):  # their marker is no one token
        assert any(map(names, choices))
    assert any(len(choice["message"]["content"] or "") > 3 for choice in choices)


def test_the_constraint_starts_after_reasoning(caller):
    choices = ask(caller, response_format=json_schema(LIST))
    for choice in choices:
        validator(LIST).validate(json.loads(choice["message"]["content"]))
    if not re.search("parser (kimi_k2|hermes),", caller.log()):  # whose prompts do not open the reasoning
        assert any(choice["message"]["reasoning"] for choice in choices)


@pytest.mark.parametrize("caller", ["hermes"], indirect=True)
def test_tool_choice_in_each_protocol(caller):
    schema, common = PARAMETERS["weather"], {"seed": 0, "temperature": 5, "logit_bias": caller.bias}
    for choice in ({"type": "any"}, {"type": "tool", "name": "f"}):
        fields = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": choice, "max_tokens": 4000}
        reply = caller.post("/v1/messages", messages=QUESTION, **fields, **common)
        validator(schema).validate(reply["content"][-1]["input"])
    for choice in ("required", {"type": "function", "name": "f"}):
        fields = {"tools": [{"type": "function", "name": "f", "parameters": schema}], "tool_choice": choice}
        reply = caller.post("/v1/responses", input="Hi", **fields, **common)
        validator(schema).validate(json.loads(reply["output"][-1]["arguments"]))

    def status(**more):
        function = {"name": "f", "parameters": record(a={"contains": {}}), **more}
        body = {"messages": QUESTION, "tools": [{"type": "function", "function": function}], "max_tokens": 1}
        replies = [
            caller.http.post(CHAT, json=body | {"tool_choice": choice}) for choice in ("auto", "required")
        ]
        assert all(reply.is_success or "'contains'" in reply.text for reply in replies)
        return [reply.status_code for reply in replies]

    assert (status(strict=True), status(), status(strict=False)) == ([400, 400], [200, 400], [200, 200])
