"""Whatever is in a history is accepted, shown to the model once, and keeps the prefix cached."""

import json
import re

import pytest
import toy_model
from chat_support import chat_driver
from reply_cases import OWN, PUBLISHED, find_template
from serving import Server

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
PIXELS = "UElYRUxT"


def message(role, *content, **fields):
    return {"role": role, "content": content[0] if isinstance(content[0], str) else list(content), **fields}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def calling(*ids, arguments="{}"):
    calls = [{"id": id, "function": {"name": "read", "arguments": arguments}} for id in ids]
    return message("assistant", "", tool_calls=calls, reasoning="I should look.")


def result(id, *content):
    return message("tool", *content, tool_call_id=id)


# Templates.

LOOP = "{% for m in messages %}BODY{% endfor %}{{ '<reply>' if add_generation_prompt }}"
TURN = "<{{ m.role }}>{{ m.content }}"
HABITS = {
    "keeps": LOOP.replace("BODY", TURN),
    "drops": LOOP.replace("BODY", "{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}"),
    "moves": "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}"
    + LOOP.replace("BODY", "{% if m.role not in ['system', 'developer'] %}" + TURN + "{% endif %}"),
    "refuses": LOOP.replace(
        "BODY", "{{ raise_exception('no') if m.role == 'system' and loop.index0 }}" + TURN
    ),
    "has-none": LOOP.replace("BODY", "{{ raise_exception('no') if m.role == 'system' }}" + TURN),
}


@pytest.fixture(scope="module")
def render(build_dir, tmp_path_factory):
    folders = {}
    with chat_driver(build_dir) as ask:

        def function(source, messages, tools=TOOLS, **fields):
            """`source` may also be the model type of a built-in format."""
            kind = source if "{" not in source else "llama"
            if kind not in folders:
                folders[kind] = tmp_path_factory.mktemp(kind)
                toy_model.make_tokenizer().save(str(folders[kind] / "tokenizer.json"))
                (folders[kind] / "config.json").write_text(json.dumps({"model_type": kind}))
            request = {"messages": json.dumps(messages), "tools": json.dumps(tools), **fields}
            request = {"variables": '{"thinking": true}', "add_generation_prompt": True} | request
            reply = ask(folder=str(folders[kind]), source=source if kind == "llama" else None, **request)
            assert "text" in reply, reply
            return reply["text"]

        yield function


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    "name", [*HABITS, "deepseek_v32", "kimi_k3", *(n for n in PUBLISHED if "not" not in n)]
)
def test_instructions_keep_their_place(render, request, name, role):
    source = HABITS.get(name) or (find_template(request, name).source if name in PUBLISHED else name)
    history = [
        *(message(role, "=1="), message(role, "=2="), message("user", "=3="), message(role, "=4=")),
        *(calling("a"), result("a", "=5="), message(role, "=6="), message(role, "=7=")),
        *(calling("b"), result("b", "=8="), message(role, "=9=")),
        *(
            message("assistant", "=10="),
            message(role, "=11="),
            message("user", "=12="),
            message(role, "=13="),
        ),
    ]
    prompts = []
    for end, marks in ((4, 4), (8, 7), (11, 9), (15, 13)):
        prompts.append(render(source, history[:end]))
        assert re.findall(r"=(\d+)=", prompts[-1]) == [str(mark + 1) for mark in range(marks)]
        plain = [m for m in history[:end] if m["role"] != role]
        closed = render(source, plain, add_generation_prompt=False)
        assert prompts[-1].endswith(render(source, plain).removeprefix(closed))
    # Within a user's turn, each prompt goes on from the one before, reasoning and all.
    for before, after in zip(prompts, prompts[1:3], strict=False):
        assert after.startswith(before.rpartition("=")[0])
    assert ("<system>=4=" in prompts[0]) == (name == "keeps")


@pytest.mark.parametrize(
    "content",
    [
        [text("x-anthropic-billing-header: cc_version=2.1.9a; cch=1f;"), text("Be brief.")],
        "x-anthropic-billing-header: cc_version=2.1.9a; cch=1f;\n\nBe brief.",
        "x-anthropic-billing-header: v=2; cch=1f;Be brief.",
        "x-anthropic-billing-header: 17\nBe brief.",
    ],
)
def test_the_billing_header_is_left_out(render, content):
    prompt = render(HABITS["keeps"], [{"role": "developer", "content": content}, message("user", "Hi")])
    assert prompt == "<system>Be brief.<user>Hi<reply>"


@pytest.mark.parametrize("arguments", ["null", "[1]", "{", "ls -l", '"{}"', 7, [1]])
def test_old_arguments_may_be_anything(render, arguments):
    history = [message("user", "Hi"), calling("a", arguments=arguments), result("a", "Bad call.")]
    assert "<tool_call>read</tool_call>" in render(OWN["glm47"].source, history)


@pytest.mark.parametrize("name", ["kimi_k2", "kimi-k2", "kimi-k2-instruct", "kimi-k2-thinking"])
def test_kimi_gets_ids_of_its_own_form(render, request, name):
    history = [
        *(message("user", "Hi"), calling("toolu_1"), result("toolu_1", "=0=")),
        *(calling("same", "same"), result("same", "=1="), result("same", "=2=")),
        *(calling("functions.read:3_5f0c"), result("functions.read:3_5f0c", "=3=")),
    ]
    prompt = render(find_template(request, name).source, history)
    calls = re.findall(r"call_begin\|>(.*?)<", prompt)
    assert calls == re.findall(r"(functions\.read:\d)(?:\\n|\s)*=\d=", prompt) and len(calls) == 4
    assert calls[1] != calls[2]


def test_tools_are_described_where_the_template_would_hide_them(render, request):
    history = [message("system", "Be brief."), message("user", "Hi")]
    hiding, showing = (find_template(request, f"deepseek-v3.{minor}").source for minor in (1, 2))
    assert render(showing, history, declare_tools=True) == render(showing, history)
    assert render(hiding, history, [], declare_tools=True) == render(hiding, history)
    example = '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>TOOL_NAME<｜tool▁sep｜>{"key": "value"}'
    assert re.search(
        rf'Be brief.*### read.*"path".*{re.escape(example)}<.*calls▁end｜><｜User｜>Hi',
        render(hiding, history, declare_tools=True),
        re.DOTALL,
    )


def test_calls_are_kept_beside_text(render):
    source = OWN["deepseek_v31"].source.replace(
        "{% if m.tool_calls %}", "{% if m.tool_calls and m.content is none %}"
    )
    prompt = render(
        source, [message("user", "Hi"), calling("a") | {"content": "I look."}, result("a", "Done")]
    )
    assert re.search("I look.*begin｜>read<.*Done", prompt)


def effort_template(condition):
    return "{% set e = reasoning_effort | default('high') %}" + condition + HABITS["keeps"]


EFFORTS = {
    "refuses-others": (
        effort_template("{{ e if e in ['high', 'no_think'] else raise_exception('no') }};"),
        "no_think high high high high high high high",
    ),
    "defaults-others": (
        effort_template("{{ e if e in ['low', 'high'] else 'max' }};"),
        "low low low high high max max high",
    ),
    "prints-any": (effort_template("{{ e }};"), "none minimal low medium high xhigh max ultra"),
}


@pytest.mark.parametrize("name", EFFORTS)
def test_an_effort_becomes_the_nearest_that_the_template_has(render, name):
    source, expected = EFFORTS[name]
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]
    prompts = [render(source, [message("user", "Hi")], reasoning_effort=effort) for effort in efforts]
    assert [prompt.partition(";")[0] for prompt in prompts] == expected.split()
    if name == "refuses-others":
        assert render(source, [message("user", "")], variables='{"thinking": false}').startswith("no_think")


@pytest.mark.parametrize("name", ["deepseek_v32", "kimi_k3", *(n for n in PUBLISHED if "not" not in n)])
def test_openais_former_function_messages_are_calls_and_results(render, request, name):
    source = find_template(request, name).source if name in PUBLISHED else name
    question, function = message("user", "Hi"), {"name": "read", "arguments": '{"path": "oats"}'}
    former = [message("assistant", "", function_call=function), message("function", "rye", name="read")]
    current = [message("assistant", "", tool_calls=[{"function": function}]), former[1] | {"role": "tool"}]
    prompt = render(source, [question, *former])
    assert prompt == render(source, [question, *current]) and prompt.count("oats") == prompt.count("rye") == 1


def test_kimi_k3_takes_any_effort(render):
    prompt = render("kimi_k3", [message("user", "Hi")], reasoning_effort="medium")
    assert "`thinking_effort=high`" in prompt


# The protocols.

ANSWER = ["Hm.", "</think>", "All done."]
CALLS = {
    "namespace": [
        "Ah.</think><tool_call>fs__read<arg_key>path</arg_key>",
        "<arg_value>a</arg_value></tool_call>",
    ],
    "custom": [
        "Oh.</think><tool_call>patch<arg_key>input</arg_key><arg_value>" + "-é\n" * 90,
        "+b</arg_value>",
        "\n</tool_call>",
    ],
}


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("histories")
    biases = toy_model.write_scripted_checkpoint(folder, OWN["glm47"].source, [ANSWER, *CALLS.values()])
    limits = ["--max-model-len", 4000, "--max-body-bytes", 250_000, "--max-request-memory-bytes", 2 << 20]
    with Server(build_dir, folder, *toy_model.FLAGS, *limits) as running:
        running.biases = dict(zip(CALLS, biases[1:], strict=True))
        yield running


def usage_of(reply):
    """The prompt's tokens, and those of them that were cached."""
    usage = reply["usage"]
    if "cache_read_input_tokens" in usage:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    kind = "prompt" if "prompt_tokens" in usage else "input"
    return usage[f"{kind}_tokens"], usage[f"{kind}_tokens_details"]["cached_tokens"]


def prompt_of(server, **body):
    return server.post("/detokenize", tokens=server.post("/tokenize", **body)["tokens"])["prompt"]


def assert_same_prompt(server, path, body, messages, tools=None):
    """Equal prompts have the same length, and all of the second but its last token is cached."""
    count, _ = usage_of(server.post(CHAT, messages=messages, tools=tools, max_tokens=1))
    assert usage_of(server.post(path, **body)) == (count, count - 1)


IMAGE_NOTE = "[An image was left out here: this model reads only text.]"
DOCUMENT_NOTE = "[A document was left out here: this model reads only text.]"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}}
PDF = {"type": "document", "title": "A", "source": {"type": "base64", "data": PIXELS}}
NOTED = [
    message("user", f"Look.\n{IMAGE_NOTE}"),
    calling("a"),
    result("a", f"8 by 8.\n{IMAGE_NOTE}"),
    message("user", DOCUMENT_NOTE),
]
USE = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
THINKING = {"type": "thinking", "thinking": "I should look."}
CALL_ITEMS = [
    {"type": "reasoning", "summary": [], "content": [text("I should look.", "reasoning_text")]},
    {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
]


def test_media_in_a_history_become_notes(server):
    url = f"data:image/png;base64,{PIXELS}"
    picture = {"type": "image_url", "image_url": {"url": url}}
    chat = [
        message("user", text("Look."), picture),
        calling("a") | {"content": [THINKING], "reasoning": None},
        result("a", text("8 by 8."), picture),
        message("user", {"type": "file", "file": {"file_data": PIXELS}}),
    ]
    assert prompt_of(server, messages=chat) == prompt_of(server, messages=NOTED)
    returned = {"type": "tool_result", "tool_use_id": "a", "content": [text("8 by 8."), IMAGE]}
    blocks = [
        message("user", text("Look."), IMAGE),
        message("assistant", THINKING, USE),
        message("user", returned, PDF),
    ]
    assert_same_prompt(server, MESSAGES, {"messages": blocks}, NOTED)
    picture = {"type": "input_image", "image_url": url}
    items = [
        message("user", text("Look.", "input_text"), picture),
        *CALL_ITEMS,
        {"type": "function_call_output", "call_id": "a", "output": [text("8 by 8.", "input_text"), picture]},
        message("user", {"type": "input_file", "file_data": PIXELS}),
    ]
    assert_same_prompt(server, RESPONSES, {"input": items}, NOTED)


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")]
)
def test_only_the_newest_attachment_is_refused(server, path, field):
    history = [message("user", "Hi"), message("assistant", "Hello"), message("user", text("Look."), IMAGE)]
    body = {
        field: [*history, message("system", "Hurry.")],
        "system": "Be brief.",
        "instructions": "Be brief.",
    }
    reply = server.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, f"{field}[2].content[1].type")
    assert server.post(path, **{field: [*history, message("user", "Never mind.")]})


@pytest.mark.parametrize(
    ("returned", "shown"),
    [
        ({"path": "a/é", "size": 1}, '{"path":"a/é","size":1}'),
        ([{"stdout": "a", "outcome": {"type": "exit"}}, "b"], '{"stdout":"a","outcome":{"type":"exit"}}\nb'),
        ([1, None, [2], IMAGE], f"1\nnull\n[2]\n{IMAGE_NOTE}"),
        (False, "false"),
        ({"type": "text", "value": "a"}, '{"type":"text","value":"a"}'),
        ([{"type": "resource", "resource": {"uri": "file:///a", "text": "b"}}], "file:///a\nb"),
    ],
)
def test_a_tool_may_return_any_json(server, returned, shown):
    question = message("user", "Hi")
    expected = [question, calling("a"), result("a", shown)]
    assert prompt_of(server, messages=[*expected[:2], expected[2] | {"content": returned}]) == prompt_of(
        server, messages=expected
    )
    block = {"type": "tool_result", "tool_use_id": "a", "content": returned}
    blocks = [question, message("assistant", THINKING, USE), message("user", block)]
    assert_same_prompt(server, MESSAGES, {"messages": blocks}, expected)
    for item in (
        {"type": "shell_call_output", "call_id": "a"},
        {"type": "local_shell_call_output", "id": "a"},
    ):
        items = [question, *CALL_ITEMS, item | {"output": returned}]
        assert_same_prompt(server, RESPONSES, {"input": items}, expected)


def test_an_empty_or_broken_reply_may_come_back(server):
    question, empty = message("user", "Hi"), {"role": "assistant", "content": None}
    for path, field in ((MESSAGES, "messages"), (RESPONSES, "input")):
        assert_same_prompt(server, path, {field: [question, empty, question]}, [question, empty, question])
    cut = '{"path": "a", "b'
    blocks = [question, message("assistant", THINKING, USE | {"input": cut}), question]
    assert_same_prompt(
        server, MESSAGES, {"messages": blocks}, [question, calling("a", arguments=cut), question]
    )


def test_the_blocks_of_hosted_tools_are_accepted(server):
    found = {
        "type": "web_search_result",
        "title": "Rye",
        "url": "https://a.example",
        "encrypted_content": PIXELS,
    }
    blocks = [
        message("user", {"type": "document", "source": {"type": "text", "data": "Hi"}}),
        message(
            "assistant",
            *(THINKING, {"type": "redacted_thinking", "data": PIXELS}, USE | {"type": "server_tool_use"}),
            *({"type": "web_search_tool_result", "tool_use_id": "a", "content": [found]}, text("A grain.")),
        ),
        message("user", "Thanks."),
    ]
    expected = [message("user", "Hi"), calling("a"), result("a", "Rye\nhttps://a.example")]
    expected += [message("assistant", "A grain."), message("user", "Thanks.")]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    assert_same_prompt(server, MESSAGES, {"messages": blocks, "tools": tools}, expected)

    items = [
        {"type": "agent_message", "author": "a", "recipient": "b", "content": [text("Hi", "input_text")]},
        {"type": "web_search_call", "id": "ws_1", "action": {}},
        CALL_ITEMS[0],
        {"type": "read_call", "call_id": "a", "action": {}},
        {"type": "read_call_output", "call_id": "a", "output": "Rye\nhttps://a.example"},
        {"type": "compaction", "encrypted_content": PIXELS},
        *expected[3:],
    ]
    assert_same_prompt(server, RESPONSES, {"input": items, "tools": [{"type": "web_search"}]}, expected)


def test_a_deferred_tool_is_declared_where_it_is_loaded(server):
    def tool(name, **fields):
        return {"name": name, "input_schema": SCHEMA, **fields}

    tools = [tool("read"), tool("later", defer_loading=True), tool("never", defer_loading=True)]
    loaded = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "later"}],
    }
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("added")}}
    blocks = [message("user", "Hi"), message("assistant", THINKING, USE), message("user", loaded)]

    def declared(name):
        return f"<tools>\n{json.dumps({'name': name, 'parameters': SCHEMA}, separators=',:')}\n</tools>"

    expected = [blocks[0], calling("a"), result("a", declared("later")), message("system", declared("added"))]
    body = {"messages": [*blocks, message("system", added)], "tools": tools}
    assert_same_prompt(server, MESSAGES, body, expected, TOOLS)

    def count(*more):
        return server.post(f"{MESSAGES}/count_tokens", messages=blocks[:1], tools=[*tools, *more])[
            "input_tokens"
        ]

    assert count({"type": "tool_search_tool_regex_20251119", "name": "search"}) > count() + 100


FLAT = {"type": "function", "name": "read", "parameters": SCHEMA}
CODEX_TOOLS = [
    {"type": "web_search"},
    {"type": "namespace", "name": "fs", "description": "Files.", "tools": [FLAT]},
    {"type": "custom", "name": "patch", "description": "Edits."},
]
CALLED = {
    "namespace": {"type": "function_call", "name": "read", "namespace": "fs", "arguments": '{"path": "a"}'},
    "custom": {"type": "custom_tool_call", "name": "patch", "input": "-é\n" * 90 + "+b"},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", CALLS)
def test_namespace_and_custom_tools_go_there_and_back(server, kind, stream):
    from openai.types.responses import Response, ResponseStreamEvent
    from pydantic import TypeAdapter

    request = {"input": "Hi", "tools": CODEX_TOOLS, "logit_bias": server.biases[kind], "stream": stream}
    body = server.http.post(RESPONSES, json=request).text
    if stream:
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: ")]
        assert all(TypeAdapter(ResponseStreamEvent).validate_python(event) for event in events)
        body = json.dumps(events[-1]["response"])
        deltas = [e["delta"] for e in events if e["type"].endswith(".delta") and e["output_index"] == 1]
        assert "".join(deltas) == (CALLED[kind].get("input") or CALLED[kind]["arguments"])
    output = Response.model_validate_json(body).to_dict()["output"]
    assert CALLED[kind].items() <= output[1].items()

    answer = {"type": output[1]["type"] + "_output", "call_id": output[1]["call_id"], "output": "Done"}
    name = {"namespace": "fs__read", "custom": "patch"}[kind]
    arguments = CALLED[kind].get("arguments") or {"input": CALLED[kind]["input"]}
    call = {"id": answer["call_id"], "function": {"name": name, "arguments": arguments}}
    reasoning = output[0]["content"][0]["text"]
    expected = [message("user", "Hi"), message("assistant", "", tool_calls=[call], reasoning=reasoning)]
    expected.append(result(answer["call_id"], "Done"))
    one_text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    functions = [
        {"name": "fs__read", "parameters": SCHEMA},
        {"name": "patch", "description": "Edits.", "parameters": one_text},
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    for history in (
        {"input": [expected[0], *output, answer]},
        {"input": [expected[0], *references, answer]},
        {"input": [answer], "previous_response_id": json.loads(body)["id"]},
    ):
        assert_same_prompt(server, RESPONSES, history | {"tools": CODEX_TOOLS}, expected, tools)


def test_a_tool_choice_may_name_any_tool_but_a_hosted_one(server):
    request = {"input": "Hi", "tools": CODEX_TOOLS, "logit_bias": server.biases["namespace"]}
    choice = {"type": "function", "name": "read", "namespace": "fs"}
    assert server.post(RESPONSES, tool_choice=choice, **request)["output"][1]["namespace"] == "fs"
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}, choice]}
    assert server.post(RESPONSES, tool_choice=choice, **request)["output"][1]["namespace"] == "fs"
    choice |= {"mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    output = server.post(RESPONSES, tool_choice=choice, max_output_tokens=20, **request)["output"]
    assert "function_call" not in [item["type"] for item in output]
    choice = {"type": "custom", "name": "patch"}
    assert server.post(RESPONSES, tool_choice=choice, max_output_tokens=1, **request)
    refusal = server.http.post(RESPONSES, json=request | {"tool_choice": {"type": "web_search"}})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tool_choice")


def test_responses_are_stored_within_a_bound(server):
    def follow(id):
        return server.http.post(RESPONSES, json={"input": "Then?", "previous_response_id": id})

    first = server.post(RESPONSES, input="Hi", instructions="Not inherited.")
    assert server.http.get(f"{RESPONSES}/{first['id']}").json() == first
    second = follow(first["id"]).json()
    answer = message("assistant", "All done.", reasoning="Hm.")
    expected = [message("user", "Hi"), *[answer, message("user", "Then?")] * 2]
    assert_same_prompt(server, RESPONSES, {"input": "Then?", "previous_response_id": second["id"]}, expected)

    private = server.post(RESPONSES, input="Hi", store=False)
    assert server.http.get(f"{RESPONSES}/{private['id']}").status_code == 404
    large = [message("user", IMAGE | {"padding": "a" * 100_000}), message("user", "Hi")]
    ids = [server.post(RESPONSES, input=large)["id"] for _ in range(6)]
    assert follow(ids[-1]).status_code == 200
    for id in (private["id"], first["id"], ids[0], "resp_1"):
        assert (follow(id).status_code, follow(id).json()["error"]["code"]) == (
            400,
            "previous_response_not_found",
        )


def test_a_length_beyond_the_room_is_clamped(server):
    question = [message("user", "Hi")]
    assert server.post(MESSAGES, messages=question, max_tokens=32000)["stop_reason"] == "end_turn"
    reply = server.post(RESPONSES, input="7" * 3900, max_output_tokens=32000, ignore_eos=True)
    assert (reply["status"], reply["usage"]["total_tokens"]) == ("incomplete", 4000)
    assert server.http.post(CHAT, json={"messages": question, "max_tokens": 32000}).status_code == 400


@pytest.mark.parametrize("length", [5000, 100_000])
def test_a_long_prompt_is_refused_in_the_words_of_its_protocol(server, length):
    def error(path, field):
        reply = server.http.post(path, json={field: [message("user", "7" * length)], "stream": True})
        assert reply.status_code == 400
        return reply.json()["error"]

    count = re.fullmatch(
        r"prompt is too long: (\d+) tokens > 4000 maximum", error(MESSAGES, "messages")["message"]
    )
    assert int(count[1]) == pytest.approx(length, rel=0.02)
    assert error(RESPONSES, "input")["code"] == "context_length_exceeded"
    assert "maximum context length is 4000 tokens" in error(CHAT, "messages")["message"]


def test_the_log_says_where_a_request_parts_from_the_cache(server):
    def parting(system="Be brief.", description="Reads.", third="secret", more=()):
        turns = [message("user", "7" * 300), message("assistant", "Yes"), message("user", f"A {third} word")]
        turns += [message("assistant", "8" * 300), message("user", "Go on."), *more]
        tools = [{"name": "read", "description": description}]
        server.post(MESSAGES, system=system, messages=turns, tools=tools, cache_salt="parting")
        return re.findall(r" parted_at=(\S+)", server.log().splitlines()[-1])

    assert parting() == parting() == parting(more=[message("assistant", "No"), message("user", "Yes")]) == []
    assert parting(third="changed") == ["messages[2]"]
    assert parting(system="Be bold.") == ["system"]
    assert parting(description="Writes.") == ["tools"]
    assert "secret" not in server.log()


def test_flags_that_set_defaults_for_requests(build_dir, tmp_path):
    source = "{{ enable_thinking }} {{ thinking }} {{ mood }}{{ clear_thinking }} " + OWN["glm47"].source
    flags = ["--default-chat-template-kwargs", '{"enable_thinking": false, "mood": "calm"}']
    flags += [
        "--return-tokens-as-token-ids",
        "--enable-force-include-usage",
        "--exclude-tools-when-tool-choice-none",
    ]
    with Server(build_dir, toy_model.write_checkpoint(tmp_path, source), *toy_model.FLAGS, *flags) as server:
        body = {"messages": [message("user", "Hi")], "tools": TOOLS}
        assert prompt_of(server, **body).startswith('False  calm [{"type"')
        body |= {"tool_choice": "none", "chat_template_kwargs": {"thinking": True}}
        assert prompt_of(server, **body).startswith(" True calm <|turn|>")
        keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        kept = {"messages": body["messages"], "context_management": keep, "max_tokens": 1}
        count, _ = usage_of(server.post(CHAT, **kept, chat_template_kwargs={"clear_thinking": False}))
        assert usage_of(server.post(MESSAGES, **kept)) == (count, count - 1)
        events = server.http.post(CHAT, json=body | {"stream": True, "logprobs": True, "max_tokens": 2}).text
        assert '"token":"token_id:' in events and events.count('"completion_tokens"') == 4
