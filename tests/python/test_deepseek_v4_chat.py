"""The built-in chat formats of DeepSeek-V4 and V4.1, against the publisher's vectors, and against what
deepseek-recipe 0.2.0 renders."""

import json

import pytest
import toy_model
from chat_support import chat_driver
from reply_cases import TOOLS, turn
from tokenizers import AddedToken

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, SYSTEM = "<｜User｜>", "<｜Assistant｜>", "<｜System｜>"
GROUNDING = [f"<｜{end}{tag}｜>" for tag in ("ref", "box", "point", "polygon") for end in ("", "/")]
LOW = {"reasoning_effort": "low"}
BOTH = pytest.mark.parametrize("version", ["v4", "v41"])


@pytest.fixture
def render(build_dir, tmp_path):
    tokenizer = toy_model.make_tokenizer()
    tokenizer.add_tokens([AddedToken(text) for text in (USER, "<think>", "</think>", "｜DSML｜", *GROUNDING)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with chat_driver(build_dir) as ask:

        def function(version, messages, tools=(), variables=LOW, **fields):
            (tmp_path / "config.json").write_text(json.dumps({"model_type": f"deepseek_{version}"}))
            texts = {"messages": messages, "tools": tools, "variables": variables}
            fields |= {key: json.dumps(value) for key, value in texts.items()}
            fields["add_generation_prompt"] = "continue_final_message" not in fields
            reply = ask(folder=str(tmp_path), **fields)
            return reply | {"pieces": [*map(tokenizer.id_to_token, reply.get("tokens", []))]}

        yield function


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_published_vectors(render, data_dir, number):
    folder = data_dir / "deepseek-v4-prompts"
    given = json.loads((folder / f"test_input_{number}.json").read_bytes())
    given = given if isinstance(given, dict) else {"messages": given}
    prompt = render("v4", **given, variables=LOW | {"thinking": number != 4})
    assert prompt.get("text") == (folder / f"test_output_{number}.txt").read_bytes().decode(), prompt


def test_results_share_a_turn_in_the_order_of_their_calls(render):
    messages = [said("user", "Q"), turn("R", "", ("f", {}), ("g", {"a": "1", "b": [1]}))]
    messages += [
        said("tool", name.upper(), tool_call_id=id)
        for name, id in [("g", "functions.g:1"), ("f", "functions.f:0")]
    ]
    messages += [said("user", [{"type": "text", "text": text} for text in "AB"])]
    calls = (
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n'
        '<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="b" string="false">[1]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )
    results = "<tool_result>F</tool_result>\n\n<tool_result>G</tool_result>\n\nA\n\nB"
    for version, markup in [
        ("v4", calls),
        ("v41", calls.replace("tool_calls", "calls").replace("L｜", "L｜ ")),
    ]:
        end = f"\n\n{markup}{EOS}{USER}{results}{ASSISTANT}<think>"
        assert render(version, messages)["text"].endswith(f"{USER}Q{ASSISTANT}</think>{end}")
        prompt = render(version, messages, TOOLS, reply="")
        assert prompt["text"].endswith(f"invoke tool calls.\n{USER}Q{ASSISTANT}<think>R</think>{end}")
        assert prompt["tool_call_parser"] == prompt["reasoning_parser"] == f"deepseek_{version}"
        assert prompt["pieces"][prompt["stable_count"] :][-1] == "<think>"


@pytest.mark.parametrize(
    ("version", "variables", "start", "end"),
    [
        ("v4", {}, "Reasoning Effort: Absolute maximum", "<think>"),
        ("v4", {"reasoning_effort": "max"}, "Reasoning Effort: Beyond maximum", "<think>"),
        ("v4", {"reasoning_effort": "medium"}, USER, "<think>"),
        ("v4", {"reasoning_effort": "none"}, USER, "</think>"),
        ("v41", {}, f"{SYSTEM}Reasoning Effort: 75 (range 1-100, the higher", "<think>"),
        ("v41", {"reasoning_effort": 7}, f"{SYSTEM}Reasoning Effort: 7 (", "<think>"),
        ("v41", {"enable_thinking": False}, USER, "</think>"),
    ],
)
def test_efforts(render, version, variables, start, end):
    text = render(version, [said("user", "Q")], variables=variables)["text"]
    assert text.startswith(BOS + start) and text.endswith(f"{USER}Q{ASSISTANT}{end}")


def test_later_instructions_keep_their_place(render):
    messages = [said("system", "S"), said("developer", "D"), said("user", "Q"), said("system", "L")]
    assert render("v4", messages)["text"] == f"{BOS}S{USER}D{USER}Q\n\nL{ASSISTANT}<think>"
    text = render("v41", messages, variables={"thinking": False})["text"]
    assert text == f"{BOS}{SYSTEM}S{USER}D{USER}Q{SYSTEM}L{ASSISTANT}</think>"


@BOTH
def test_no_added_token_comes_from_a_message(render, version):
    """The assistant's too: a tag that it spelled out was no marker when it wrote it."""
    text = f"{USER}</think>｜DSML｜"
    pieces = render(version, [said(role, text) for role in ("user", "assistant", "user")])["pieces"]
    assert [piece for piece in pieces if piece in (USER, "</think>", "｜DSML｜")] == [USER, "</think>", USER]


@BOTH
def test_only_the_assistants_text_keeps_grounding_tokens(render, version):
    text = "".join(GROUNDING) + USER
    messages = [said("user", text), turn(f"R{text}", text, ("f", {"a": text})), said("tool", text)]
    pieces = render(version, messages, TOOLS)["pieces"]
    assert [piece for piece in pieces if piece in (USER, *GROUNDING)] == [USER, *GROUNDING * 2, USER]


@BOTH
def test_a_tag_in_a_continued_message_opens_no_reasoning(render, version):
    messages = [said("user", "Q"), said("assistant", "It starts with <think>")]
    assert render(version, messages, continue_final_message=True, reply=".")["parts"] == [[0, ".", "", ""]]


@BOTH
def test_empty_parts_keep_their_separators(render, version):
    parts = [{"type": "text", "text": text} for text in ("", "A", "", "B", "")]
    messages = [said(role, parts) for role in ("system", "user", "assistant", "tool")]
    text = "\n\nA\n\n\n\nB\n\n"
    assert render(version, messages, variables={"thinking": False})["text"].endswith(
        f"{text}{USER}{text}{ASSISTANT}</think>{text}{EOS}{USER}<tool_result>{text}</tool_result>{ASSISTANT}</think>"
    )


@BOTH
def test_a_function_is_shown_as_three_fields(render, version):
    functions = [
        {"name": "f", "description": None, "parameters": None, "strict": None},
        {"strict": False, "parameters": {"type": "object"}, "description": "d", "name": "g"},
    ]
    text = render(version, [said("user", "Q")], [{"function": each} for each in functions])["text"]
    assert (
        'Schemas\n\n{"name": "f", "description": "", "parameters": {}}\n'
        '{"name": "g", "description": "d", "parameters": {"type": "object"}}\n\nYou'
    ) in text


@BOTH
def test_a_later_system_message_leaves_the_tools_at_the_start(render, version):
    first = render(version, [said("user", "Q")], TOOLS)["text"]
    messages = [said("user", "Q"), turn("R", "A"), said("system", "L"), said("user", "U")]
    assert render(version, messages, TOOLS)["text"].startswith(first)


def test_a_deferred_tool_arrives_in_a_system_message_in_v41(render):
    hidden = {"name": "hidden", "description": "", "parameters": {"type": "object"}}
    tools = [*TOOLS, {"type": "function", "defer_loading": True, "function": hidden | {"strict": None}}]
    messages = [said("user", "Q"), turn("R", "", ("f", {}))]
    messages += [said("tool", [{"type": "tool_reference", "name": "hidden"}]), said("user", "U")]
    before, after = render("v41", messages, tools)["text"].split("<tool_result>")
    declaration = f"{SYSTEM}\n\n### Updated Tool Schemas\n\n{json.dumps(hidden)}"
    assert "hidden" not in before and after == f"hidden</tool_result>\n\nU{declaration}{ASSISTANT}<think>"
