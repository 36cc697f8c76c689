"""What a client gets of a scripted model's reply: recovered calls, stop strings, budgets and schemas."""

import json
import re
from contextlib import contextmanager

import pytest
import toy_model
from reply_cases import OWN, QUESTION
from schema_cases import INTEGER, TEXT, record
from serving import Server

CHAT = "/v1/chat/completions"


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


READ = tool("read", record(["path"], path=TEXT | {"minLength": 1}, offset=INTEGER, limit=INTEGER))
# Each piece is a token that predicts the next, so no two may be the same.
THINKS = ["Next", " Task:", " add", " them", " up.", "</think>", "\nThe sum", " is 9.", " Task: none"]
# No piece here is one tag, which would make all other spellings of that tag quotations.
SCRIPTS = {
    "plain": ["Just.</think>", "Text."],
    "in_thought": ["Look.", "<tool_call>read<arg_key>path</arg_key><arg_value>a.txt</arg_value></tool_call>"],
    "unclosed": ["Hm.</think>", "<tool_call>read<arg_key>path</arg_key><arg_value>b.txt</tool_call>", " "],
    "reordered": [
        "So.</think><tool_call>read",
        "<arg_key>limit</arg_key><arg_value>5</arg_value>",
        "<arg_key>path</arg_key><arg_value><p></p></arg_value>",
        "<arg_key>offset</arg_key><arg_value>9</arg_value></tool_call>",
    ],
    "set": ["Trees.</think>", '{"v": ["oak", ', '"elm"]}'],
    "pattern": ["Keys.</think>", '{"v": {"x-size": "big"}}'],
    "either": ["Or.</think>", '{"v": {"b": "yes"}}'],
    "link": ["Link.</think>", '{"v": "https://example.org/a"}'],
}


@contextmanager
def scripted(build_dir, folder, source, scripts):
    biases = toy_model.write_scripted_checkpoint(folder, source, [*scripts.values()])
    with Server(build_dir, folder, *toy_model.FLAGS) as running:
        running.biases = dict(zip(scripts, biases, strict=True))
        yield running


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    with scripted(build_dir, tmp_path_factory.mktemp("replies"), OWN["glm47"].source, SCRIPTS) as running:
        yield running


@pytest.fixture(scope="module")
def thinker(build_dir, tmp_path_factory):
    with scripted(
        build_dir, tmp_path_factory.mktemp("thinker"), OWN["glm47"].source, {"thinks": THINKS}
    ) as running:
        yield running


def ask(server, script, **fields):
    """The reasoning, the content, the calls and the finish reason, which a stream must add up to as well."""
    body = {
        "messages": QUESTION,
        "temperature": 0,
        "max_tokens": 60,
        "logit_bias": server.biases[script],
    } | fields
    (choice,) = server.post(CHAT, **body)["choices"]
    events = server.http.post(CHAT, json=body | {"stream": True}).text
    chunks = [json.loads(data)["choices"][0] for data in re.findall(r"^data: (\{.*)", events, re.MULTILINE)]

    def summary(messages, finish):
        texts = ["".join(message.get(key) or "" for message in messages) for key in ("reasoning", "content")]
        calls = [call["function"] for message in messages for call in message.get("tool_calls") or []]
        arguments = "".join(call.get("arguments", "") for call in calls)
        return *texts, json.loads(arguments) if calls else None, finish

    whole = summary([choice["message"]], choice["finish_reason"])
    assert summary([chunk["delta"] for chunk in chunks], chunks[-1]["finish_reason"]) == whole
    return whole


THOUGHT = "Next Task: add them up."


@pytest.mark.parametrize(
    ("stop", "content"),
    [
        ("Task:", "\nThe sum is 9. "),
        ("think>", "\nThe sum is 9. Task: none"),
        ("m i", "\nThe su"),
        ("up.<", None),
    ],
)
def test_stop_strings_do_not_fire_in_reasoning(thinker, stop, content):
    assert ask(thinker, "thinks", stop=[stop]) == (
        THOUGHT,
        content or "\nThe sum is 9. Task: none",
        None,
        "stop",
    )


@pytest.mark.parametrize("budget", [0, 3, 5, 50, -1])
def test_thinking_token_budget(thinker, budget):
    thought = "".join(THINKS[:5][: budget if budget >= 0 else None])
    assert ask(thinker, "thinks", thinking_token_budget=budget)[:2] == (thought, "\nThe sum is 9. Task: none")


def test_a_budget_holds_beside_a_schema_and_on_messages(thinker):
    form = {"structured_outputs": {"choice": ["yes", "no"]}, "thinking_token_budget": 2}
    assert ask(thinker, "thinks", **form)[:2] in [("Next Task:", "yes"), ("Next Task:", "no")]
    thinking = {"type": "enabled", "budget_tokens": 2}
    reply = thinker.post("/v1/messages", messages=QUESTION, max_tokens=60, temperature=0, thinking=thinking)
    assert reply["content"][0]["thinking"] == "Next Task:"


def test_usage_counts_reasoning_tokens_with_their_closing_tag(thinker):
    usage = thinker.post(CHAT, messages=QUESTION, temperature=0, n=2)["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 2 * 6


def test_a_call_in_reasoning_is_made(server):
    assert ask(server, "in_thought", tools=[READ]) == ("Look.", "", {"path": "a.txt"}, "tool_calls")


def test_only_a_call_that_the_model_ended_is_recovered(server):
    assert ask(server, "unclosed", tools=[READ]) == ("Hm.", "", {"path": "b.txt"}, "tool_calls")
    assert ask(server, "unclosed", tools=[READ], max_tokens=2)[2:] == (None, "length")


def test_allowed_tools_in_auto_mode_leave_all_else_free(server):
    def reply(script, name):
        listed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": listed}
        return ask(server, script, tools=[READ, tool("write", record())], tool_choice=choice)

    assert reply("plain", "write") == ask(server, "plain")
    assert reply("reordered", "read")[2]["limit"] == 5
    assert reply("reordered", "write")[2] is None


def test_a_forced_call_takes_its_arguments_in_any_order(server):
    arguments = {"limit": 5, "path": "<p></p>", "offset": 9}
    assert ask(server, "reordered", tools=[READ], tool_choice="required") == (
        "So.",
        "",
        arguments,
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("script", "schema"),
    [
        ("set", {"type": "array", "items": TEXT, "uniqueItems": True}),
        ("pattern", {"type": "object", "patternProperties": {"^x-": TEXT}, "additionalProperties": False}),
        ("either", record([], a=TEXT, b=TEXT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        ("link", TEXT | {"format": "uri", "minLength": 1, "maxLength": 2083}),
    ],
)
def test_a_schema_leaves_a_valid_reply_as_it_is(server, script, schema):
    form = {"type": "json_schema", "json_schema": {"name": "m", "schema": record(v=schema)}}
    assert ask(server, script, response_format=form)[1::2] == ("".join(SCRIPTS[script][1:]), "stop")


def test_hy4s_tags_carry_the_checkpoints_suffix(build_dir, tmp_path):
    def suffixed(text):
        return re.sub(r"(</?(think|tool_calls?|arg_key|arg_value))>", r"\1:6f2a>", text)

    pieces = [
        "Hm",
        ".",
        "</think>",
        "Here.",
        "<tool_calls>",
        "<tool_call>",
        "read",
        "<arg_key>path</arg_key>",
    ]
    pieces += [
        "<arg_value>7</arg_value>",
        "<arg_key>any</arg_key><arg_value>8</arg_value>",
        "</tool_call></tool_calls>",
    ]
    scripts = {"call": [*map(suffixed, pieces)]}
    tools = [tool("read", record(path=INTEGER, any={}))]
    with scripted(build_dir, tmp_path, suffixed(OWN["hy_v4"].source), scripts) as hy4:
        assert "tool-call parser hy_v4, reasoning parser hy_v4" in hy4.log()
        expected = ("Here.", {"path": 7, "any": "8"}, "tool_calls")
        assert ask(hy4, "call", tools=tools) == ("Hm.", *expected)
        tools[0]["function"]["strict"] = True
        assert ask(hy4, "call", tools=tools, thinking_token_budget=1, stop=["m"]) == ("Hm", *expected)
