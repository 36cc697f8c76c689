"""Tool conversations through the official `openai` and `anthropic` clients, on a scripted model."""

import itertools
import json
from contextlib import contextmanager

import anthropic
import pytest
import toy_model
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from reply_cases import (
    ARGUMENTS,
    OWN,
    PUBLISHED,
    QUESTION,
    SCHEMA,
    TOOLS,
    find_template,
    generated_text,
    turn,
)
from serving import Server

CALLS = [("weather", ARGUMENTS), ("my-clock.v2", {})]
CALLING, ANSWERING = (
    turn("I need two tools.", "One moment 🦊", *CALLS),
    turn("Now I know it.", "It will rain all day."),
)
NAMES = [tool["function"]["name"] for tool in TOOLS]
CLAUDE_TOOLS = [{"name": name, "description": "Looks it up.", "input_schema": SCHEMA} for name in NAMES]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
MODEL = {"model": "toy"}


@contextmanager
def scripted(build_dir, folder, template, turns, *flags):
    texts = [generated_text(template, message) for message in turns]
    scripts = [toy_model.cut_into_pieces(text, "".join(texts)) for text in texts]
    biases = toy_model.write_scripted_checkpoint(folder, template.source, scripts)
    with Server(build_dir, folder, *toy_model.FLAGS, "--served-model-name", "toy", *flags) as running:
        running.scripts = scripts
        running.say = [{"logit_bias": bias, "chat_template_kwargs": template.variables} for bias in biases]
        yield running


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "glm45", "--reasoning-parser", "glm45"]
    folder = tmp_path_factory.mktemp("scripted")
    with scripted(build_dir, folder, OWN["glm47"], [CALLING, ANSWERING], *flags) as running:
        yield running


@pytest.fixture(autouse=True)
def cold_cache(server):
    server.http.post("/reset_prefix_cache")


def claude_at(server):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=transport)


@pytest.fixture(scope="module")
def claude(server):
    with claude_at(server) as client:
        yield client


def run_rounds(ask):
    """Three rounds of calls and an answer. `ask` takes the number of the script, and gives the tokens that
    were cached and all that were read and written. Only the token that ends a reply is computed again."""
    known = 1
    for script in (0, 0, 0, 1):
        cached, total = ask(script)
        assert cached == known - 1
        known = total


# Chat completions.


def chat(server, stream, script=0, messages=QUESTION, **fields):
    request = {**MODEL, "messages": messages, "tools": TOOLS, "extra_body": server.say[script], **fields}
    completions = server.client().chat.completions
    if not stream:
        return completions.create(**request)
    with completions.stream(**request, stream_options={"include_usage": True}) as events:
        events.until_done()
        return events.current_completion_snapshot


def as_turn(choice):
    message = choice.message
    assert getattr(message, "reasoning", "") == getattr(message, "reasoning_content", "")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return turn(getattr(message, "reasoning", ""), message.content or "", *calls)


def results_for(message):
    return [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls or []]


@pytest.mark.parametrize("stream", [False, True])
def test_four_rounds_of_chat(server, stream):
    messages = list(QUESTION)

    def ask(script):
        reply = chat(server, stream, script, messages)
        (choice,) = reply.choices
        assert as_turn(choice) == [CALLING, ANSWERING][script]
        assert choice.finish_reason == ["tool_calls", "stop"][script]
        messages.extend([choice.message.to_dict(), *results_for(choice.message)])
        return reply.usage.prompt_tokens_details.cached_tokens, reply.usage.total_tokens

    run_rounds(ask)
    assert len({message["tool_call_id"] for message in messages if message["role"] == "tool"}) == 6


@pytest.mark.parametrize("name", ["kimi_k2", *(name for name in PUBLISHED if "not" not in name)])
def test_each_format_is_found_and_keeps_the_cache(build_dir, tmp_path, request, name):
    template = find_template(request, name)
    message = turn("I need two tools." if template.reasons else "", "", *CALLS)
    with scripted(build_dir, tmp_path, template, [message]) as running:
        assert f"tool-call parser {template.parser}," in running.log()
        first = chat(running, stream=False)
        reply = first.choices[0].message
        assert as_turn(first.choices[0]) == message and reply.content is None
        second = chat(running, True, 0, [*QUESTION, reply, *results_for(reply)])
        assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_streams_agree_wherever_the_reply_is_cut(server):
    def texts(message):
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        return getattr(message, "reasoning", ""), message.content or "", calls

    for limit in range(1, len(server.scripts[0]) + 1):
        whole, streamed = (chat(server, stream, max_tokens=limit, n=2).choices for stream in (False, True))
        assert [texts(choice.message) for choice in whole + streamed] == [texts(whole[0].message)] * 4
        assert {choice.finish_reason for choice in whole + streamed} == {"length"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_can_limit_what_comes_back(server, stream):
    def reply(**fields):
        return as_turn(chat(server, stream, **fields).choices[0])

    assert reply(parallel_tool_calls=False) == turn(CALLING["reasoning"], CALLING["content"], CALLS[0])
    unparsed = turn(CALLING["reasoning"], "".join(server.scripts[0]).partition("</think>")[2])
    assert reply(tool_choice="none") == reply(tools=[]) == unparsed
    assert reply(extra_body={"include_reasoning": False}) == turn("", CALLING["content"], *CALLS)


def test_markers_may_be_special_tokens(build_dir, tmp_path):
    script = ["<think>", "hm", "</think>", "<tool_call>", '{"name": "weather"}', "</tool_call>"]
    toy_model.write_scripted_checkpoint(
        tmp_path, OWN["hermes"].source, [script], special=script[::3] + script[2::3]
    )
    with Server(build_dir, tmp_path, *toy_model.FLAGS) as running:
        reply = running.client().chat.completions.create(model="", messages=QUESTION, tools=TOOLS)
        assert as_turn(reply.choices[0]) == turn("hm", "", ("weather", {}))


def test_tools_can_be_turned_off(build_dir, tmp_path):
    with scripted(build_dir, tmp_path, OWN["hermes"], [ANSWERING], "--no-enable-auto-tool-choice") as running:
        refusal = running.http.post("/v1/chat/completions", json={"messages": QUESTION, "tools": TOOLS})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tools")
        assert as_turn(chat(running, False, tool_choice="none").choices[0]) == ANSWERING


# Anthropic's Messages.


def message_from(claude, server, stream, script=0, messages=QUESTION, **fields):
    request = {**MODEL, "max_tokens": 99, "messages": messages, "tools": CLAUDE_TOOLS, **fields}
    if not stream:
        reply = claude.messages.create(**request, extra_body=server.say[script])
        return anthropic.types.Message.model_validate(reply.to_dict())
    with claude.messages.stream(**request, extra_body=server.say[script]) as events:
        return events.get_final_message()


def blocks_as_turn(blocks):
    reasoning, content = (
        "".join(getattr(b, kind) for b in blocks if b.type == kind) for kind in ("thinking", "text")
    )
    assert all(block.signature for block in blocks if block.type == "thinking")
    return turn(reasoning, content, *((b.name, b.input) for b in blocks if b.type == "tool_use"))


@pytest.mark.parametrize("stream", [False, True])
def test_four_rounds_of_messages(claude, server, stream):
    messages = list(QUESTION)

    def ask(script):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {len(messages)}", "Hi")
        ]
        count = claude.messages.count_tokens(**MODEL, messages=messages, tools=CLAUDE_TOOLS, system=system)
        reply = message_from(claude, server, stream, script, messages, system=system)
        assert blocks_as_turn(reply.content) == [CALLING, ANSWERING][script]
        assert reply.stop_reason == ["tool_use", "end_turn"][script]
        results = [{"type": "tool_result", "tool_use_id": b.id, "content": "rain"} for b in reply.content[2:]]
        messages.extend(
            [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        )
        cached = reply.usage.cache_read_input_tokens
        assert count.input_tokens == cached + reply.usage.input_tokens
        return cached, count.input_tokens + reply.usage.output_tokens

    run_rounds(ask)


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_says_why_it_stopped(claude, server, stream):
    reply = message_from(claude, server, stream, 1, stop_sequences=["rain"])
    assert (reply.stop_reason, reply.stop_sequence, reply.content[1].text) == (
        "stop_sequence",
        "rain",
        "It will ",
    )
    reply = message_from(claude, server, stream, max_tokens=9)
    assert reply.stop_reason == "max_tokens"
    assert blocks_as_turn(reply.content) == as_turn(chat(server, False, max_tokens=9).choices[0])
    reply = message_from(
        claude, server, stream, tool_choice={"type": "auto", "disable_parallel_tool_use": True}
    )
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"]


# OpenAI's Responses.


def response_from(server, stream, script=0, items=QUESTION, **fields):
    request = {**MODEL, "input": items, "tools": FLAT_TOOLS, "extra_body": server.say[script], **fields}
    responses = server.client().responses
    if not stream:
        return Response.model_validate(responses.create(**request).to_dict())
    with responses.stream(**request) as events:
        return events.get_final_response()


def items_as_turn(items):
    reasoning, content = (
        "".join(i.content[0].text for i in items if i.type == k) for k in ("reasoning", "message")
    )
    return turn(
        reasoning, content, *((i.name, json.loads(i.arguments)) for i in items if i.type == "function_call")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_four_rounds_of_responses(server, stream):
    items = list(QUESTION)

    def ask(script):
        reply = response_from(server, stream, script, items, instructions="Hi")
        assert (items_as_turn(reply.output), reply.status) == ([CALLING, ANSWERING][script], "completed")
        items.extend(item.to_dict() for item in reply.output)
        items.extend(
            {"type": "function_call_output", "call_id": i.call_id, "output": "rain"} for i in reply.output[2:]
        )
        thought = server.scripts[script][: reply.usage.output_tokens_details.reasoning_tokens]
        assert "</think>" in "".join(thought) and "</think>" not in "".join(thought[:-1])
        return reply.usage.input_tokens_details.cached_tokens, reply.usage.total_tokens

    run_rounds(ask)


@pytest.mark.parametrize(("limit", "status"), [(99, "completed"), (9, "incomplete")])
def test_the_events_of_a_response_add_up_to_it(server, limit, status):
    request = {**MODEL, "input": "Will it rain?", "tools": FLAT_TOOLS, "max_output_tokens": limit}
    adapter = TypeAdapter(ResponseStreamEvent)
    stream = server.client().responses.create(**request, stream=True)
    events = [adapter.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    output = events[-1].response.output
    assert output == [event.item for event in events if event.type == "response.output_item.done"]
    for item in output:
        joined = "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
        assert joined == (item.arguments if item.type == "function_call" else item.content[0].text)
    whole = server.client().responses.create(**request)
    assert (items_as_turn(whole.output), whole.status) == (items_as_turn(output), status)


# The translations.


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def text_block(text, kind="text"):
    return {"type": kind, "text": text}


def test_all_protocols_make_the_same_prompt(build_dir, tmp_path):
    """Equal prompts have the same length, and all of the second but its last token is cached."""
    source = "{{ thinking }} {{ reasoning_effort }} " + OWN["kimi_k2"].source
    call_id = "functions.weather:0"
    messages = [
        {"role": "system", "content": "a\nb"},
        *QUESTION,
        turn("r", "c", CALLS[0]),
        {"role": "tool", "tool_call_id": call_id, "content": "d\ne"},
        {"role": "user", "content": "f"},
    ]
    use = {"type": "tool_use", "id": call_id, "name": "weather", "input": ARGUMENTS}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": [text_block("d"), text_block("e")]}
    blocks = [
        *QUESTION,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}, text_block("c"), use]},
        user(result, text_block("f")),
    ]
    items = [
        {"role": "developer", "content": [text_block("a", "input_text"), text_block("b", "input_text")]},
        *QUESTION,
        {"type": "reasoning", "summary": [text_block("r", "summary_text")]},
        {"role": "assistant", "content": "c"},
        {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": call_id, "output": "d\ne"},
        user(text_block("f", "input_text")),
    ]
    with Server(build_dir, toy_model.write_checkpoint(tmp_path, source), *toy_model.FLAGS) as running:
        usage = running.post(
            "/v1/chat/completions", messages=messages, tools=TOOLS, reasoning_effort="low", max_tokens=1
        )["usage"]
        cached = usage["prompt_tokens"] - 1
        request = {
            "system": [text_block("a"), text_block("b")],
            "tools": CLAUDE_TOOLS,
            "max_tokens": 1,
            "output_config": {"effort": "low"},
        }
        usage = running.post("/v1/messages", messages=blocks, **request)["usage"]
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, cached)
        usage = running.post(
            "/v1/responses", input=items, tools=FLAT_TOOLS, reasoning={"effort": "low"}, max_output_tokens=1
        )["usage"]
        assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (cached + 1, cached)

        prefilled = [*QUESTION, {"role": "assistant", "content": "It"}]
        expected = running.post(
            "/tokenize",
            messages=prefilled,
            continue_final_message=True,
            chat_template_kwargs={"thinking": False},
        )
        counted = running.post("/v1/messages/count_tokens", messages=prefilled, thinking={"type": "disabled"})
        assert counted == {"input_tokens": expected["count"]}


LONG = {"zip": "1", "text": " ".join(map(str, range(1000, 1075)))}


@pytest.fixture(scope="module")
def writer(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    with scripted(build_dir, folder, OWN["glm47"], [turn("r", "", ("weather", LONG))]) as running:
        running.cut = len(running.scripts[0]) - 8
        yield running


def test_a_long_call_streams_as_it_is_written(writer):
    stream = writer.client().chat.completions.create(**MODEL, messages=QUESTION, tools=TOOLS, stream=True)
    first, *rest = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or []]
    assert first.id and first.function.name == "weather" and "1074" not in first.function.arguments
    assert all((call.index, call.id, call.function.name) == (0, None, None) for call in rest)
    assert json.loads("".join(call.function.arguments for call in [first, *rest])) == LONG
    with claude_at(writer) as claude:
        assert message_from(claude, writer, True).content[1].input == LONG
    assert json.loads(response_from(writer, True).output[1].arguments) == LONG


def test_a_long_call_that_is_cut_off_stays_a_call(writer):
    whole, streamed = (chat(writer, stream, max_tokens=writer.cut).choices[0] for stream in (False, True))
    arguments = whole.message.tool_calls[0].function.arguments
    assert arguments == streamed.message.tool_calls[0].function.arguments
    assert json.dumps(LONG).startswith(arguments) and "1050" in arguments and "1074" not in arguments
    assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == ("length", "length", None)
    assert chat(writer, False, stop="1074").choices[0].finish_reason == "stop"
    history = [*QUESTION, whole.message, *results_for(whole.message)]
    assert chat(writer, False, messages=history).choices[0].finish_reason == "tool_calls"
    with claude_at(writer) as claude:
        whole, streamed = (message_from(claude, writer, s, max_tokens=writer.cut) for s in (False, True))
        assert whole.stop_reason == streamed.stop_reason == "max_tokens"
        assert [block.type for block in whole.content] == ["thinking"]
    item = response_from(writer, False, max_output_tokens=writer.cut).output[-1]
    assert (item.status, item.arguments) == ("incomplete", arguments)


@pytest.mark.parametrize("after_a_call", [False, True])
def test_a_cut_call_never_looks_whole(build_dir, tmp_path, after_a_call):
    first = [("my-clock.v2", {})] * after_a_call
    text = generated_text(OWN["glm47"], turn("r", "", *first, ("weather", LONG))).partition(" 1074")[0]
    toy_model.write_scripted_checkpoint(
        tmp_path, OWN["glm47"].source, [toy_model.cut_into_pieces(text, text)]
    )
    with Server(build_dir, tmp_path, *toy_model.FLAGS, "--served-model-name", "toy") as running:
        for stream, stop in itertools.product((False, True), ([], ["1070"])):
            running.say = [{"stop": stop, "chat_template_kwargs": OWN["glm47"].variables}]
            (choice,) = chat(running, stream).choices
            assert choice.finish_reason == "stop" and len(choice.message.tool_calls) == len(first) + 1
            with pytest.raises(json.JSONDecodeError):
                json.loads(choice.message.tool_calls[-1].function.arguments)
            with claude_at(running) as claude:
                reply = message_from(claude, running, stream)
            assert reply.stop_reason == ("stop_sequence" if stop else "max_tokens")
            assert stream or blocks_as_turn(reply.content) == turn("r", "", *first)
            running.say[0]["stream"] = stream
            body = {"input": QUESTION, "tools": FLAT_TOOLS, **running.say[0]}
            last = running.http.post("/v1/responses", json=body).text.strip().split("data: ")[-1]
            response = json.loads(last).get("response") or json.loads(last)
            assert response["status"] == response["output"][-1]["status"] == "incomplete"


@pytest.mark.parametrize(
    ("path", "sign"), [("/v1/messages", "event: ping"), ("/v1/responses", ": generating")]
)
def test_a_stream_stays_alive_while_a_value_is_held(build_dir, tmp_path, path, sign):
    message = turn("r", "", ("weather", {"hours": [*range(1000, 1065)]}))
    with scripted(build_dir, tmp_path, OWN["glm47"], [message]) as running:
        tools = CLAUDE_TOOLS if path == "/v1/messages" else FLAT_TOOLS
        body = {"messages": QUESTION, "input": QUESTION, "tools": tools, "stream": True}
        text = running.http.post(path, json=body).text
        assert text.index(sign) < text.index("1064")


@pytest.mark.parametrize(("path", "event"), [("/v1/messages", "error"), ("/v1/responses", "response.failed")])
def test_a_failure_ends_the_stream_with_an_event(serve_toy, path, event):
    poisoned = [{"role": "user", "content": "<|poison|>"}]
    with serve_toy("--trust-special-tokens") as running:
        text = running.http.post(path, json={"messages": poisoned, "input": poisoned, "stream": True}).text
    name, data = text.strip().split("\n")[-2:]
    assert name == f"event: {event}" and json.loads(data.removeprefix("data: "))["type"] == event
    assert "NaN" in data


IMAGE = {"type": "image", "source": {}}
BAD_FIELDS = {
    "/v1/chat/completions": [
        ("tool_choice", {"type": "function", "function": {"name": "absent"}}, ""),
        ("tools", [{"type": "custom"}], "[0].type"),
        ("parallel_tool_calls", 1, ""),
    ],
    "/v1/messages": [
        ("messages", None, ""),
        ("messages", [], ""),
        ("messages", [None], "[0]"),
        ("messages", [{"content": "a"}], "[0].role"),
        ("messages", [{"role": "user", "content": 1}], "[0].content"),
        ("messages", [user(text_block("a"), IMAGE)], "[0].content[1].type"),
        ("messages", [user({"type": "tool_result"})], "[0].content[0].tool_use_id"),
        (
            "messages",
            [{"role": "assistant", "content": [{"type": "tool_use", "id": 1}]}],
            "[0].content[0].id",
        ),
        ("system", [{"type": "text", "text": 1}], "[0].text"),
        ("tools", [{"type": "bash_20250124", "name": "bash"}], "[0].type"),
        ("tools", [{}], "[0].name"),
        ("tool_choice", {"type": "tool"}, ""),
        ("stop_sequences", [1], ""),
        ("n", 2, ""),
    ],
    "/v1/responses": [
        ("input", None, ""),
        ("input", [], ""),
        ("input", 1, ""),
        ("input", [{"type": "item_reference", "id": "a"}], "[0].id"),
        ("input", [user({"type": "input_image"})], "[0].content[0].type"),
        ("input", [{"type": "function_call", "call_id": "a"}], "[0].name"),
        ("instructions", 1, ""),
        ("tools", [{"name": "a"}], "[0].type"),
        ("tool_choice", {"type": "web_search"}, ""),
        ("previous_response_id", "resp_1", ""),
        ("background", True, ""),
        ("include", ["message.output_text.logprobs"], ""),
        ("max_output_tokens", 0, ""),
    ],
}


@pytest.mark.parametrize("path", BAD_FIELDS)
def test_a_bad_field_is_named(server, path):
    for field, value, inside in BAD_FIELDS[path]:
        reply = server.http.post(
            path, json={"messages": QUESTION, "input": "a", "stream": True, field: value}
        )
        assert reply.status_code == 400, (field, value)
        error = reply.json()["error"]
        assert error["param"] == field + inside and field + inside in error["message"], error


def test_unsupported_schemas_are_refused(claude, server):
    schema = {"type": "json_schema", "name": "a", "schema": {"contains": {}}}
    assert (
        server.http.post("/v1/responses", json={"input": "a", "text": {"format": schema}}).status_code == 400
    )
    with pytest.raises(
        anthropic.BadRequestError, match="output_config: .*'contains' is not supported"
    ) as caught:
        claude.messages.create(**MODEL, max_tokens=1, messages=QUESTION, output_config={"format": schema})
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
