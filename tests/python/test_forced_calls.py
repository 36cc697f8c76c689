"""Forced and strict calls in every format, and constraints after reasoning. The model writes gibberish."""

import json
import re

import pytest
import toy_model
from reply_cases import OWN, QUESTION
from schema_cases import (
    INTEGER,
    LIST,
    PETS,
    TEXT,
    json_schema,
    record,
    validator,
)
from serving import Server
from tokenizers import AddedToken

CHAT = "/v1/chat/completions"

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
# In these formats only a tag with the token ｜DSML｜ ends a value, and those in CLOSING are quotations.
CLOSING_IN_PIECES = {
    "deepseek_v32": ["</", "｜DSML｜", "parameter>"],
    "deepseek_v4": ["</", "｜DSML｜", "parameter>"],
    "deepseek_v41": ["</", "｜DSML｜", " parameter>"],
}


def tools(**more):
    return [
        {"type": "function", "function": {"name": n, "parameters": p, **more}} for n, p in PARAMETERS.items()
    ]


@pytest.fixture(scope="module", params=OWN)
def caller(request, build_dir, tmp_path_factory):
    """A toy model in each format of calls, whose markers are special tokens."""
    folder = toy_model.write_checkpoint(tmp_path_factory.mktemp("caller"), OWN[request.param].source)
    tokenizer = toy_model.make_tokenizer()
    in_pieces = CLOSING_IN_PIECES.get(request.param, [])
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in MARKERS + in_pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(
        json.dumps(toy_model.CONFIG | {"vocab_size": tokenizer.get_vocab_size()})
    )
    with Server(build_dir, folder, *toy_model.FLAGS, "--load-format", "dummy") as running:
        running.bias = {tokenizer.token_to_id(piece): 16 for piece in [*CLOSING, *'"]}']}
        running.bias |= {tokenizer.token_to_id(piece): 28 for piece in in_pieces}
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


def allowed(mode, *functions):
    listed = [{"type": "function", "function": {"name": name}} for name in functions]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}


@pytest.mark.parametrize("caller", ["hermes", "glm47"], indirect=True)
def test_only_allowed_tools_are_called(caller):
    choices = ask(caller, tools=tools(), tool_choice=allowed("required", "pair", "tag"), max_tokens=600)
    assert all(map(names, choices)) and {name for c in choices for name in names(c)} == {"pair", "tag"}
    body = {"messages": QUESTION, "tools": tools(), "max_tokens": 1, "return_token_ids": True}
    prompts = [
        caller.post(CHAT, tool_choice=c, **body)["prompt_token_ids"] for c in ("auto", allowed("auto", "tag"))
    ]
    assert prompts[0] == prompts[1]
    for bad in (
        allowed("auto", "tag", "absent"),
        allowed("required"),
        allowed("none", "tag"),
        allowed("auto", 1),
        allowed("auto", *["tag"] * 1025),
    ):
        refusal = caller.http.post(CHAT, json=body | {"tool_choice": bad})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tool_choice")
