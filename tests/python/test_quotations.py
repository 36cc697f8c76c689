"""Markers count only as real tokens: the same text from other tokens is a quotation. For
DeepSeek-V4's, deepseek-recipe 0.2.0 reads quotations in reasoning, content and arguments as expected here."""

import json
import re
import subprocess

import pytest
import toy_model
from chat_support import chat_driver
from reply_cases import OWN, QUESTION, TOOLS, generated_text, turn
from schema_cases import TEXT, record
from serving import PATIENCE, Server, environment
from tokenizers import AddedToken

from latens import LLM, SamplingParams, StructuredOutputsParams

CHAT = "/v1/chat/completions"


def tags(*names):
    return [f"<{slash}{name}>" for name in ("think", *names) for slash in ("", "/")]


DEEPSEEK = [f"<｜tool▁{word}｜>" for word in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
KIMI = ["calls_section_begin", "calls_section_end", "call_begin", "call_end", "call_argument_begin"]
TOKENS = dict.fromkeys(["deepseek_v32", "deepseek_v4", "deepseek_v41"], ["｜DSML｜", *tags()])
TOKENS |= dict.fromkeys(["deepseek_v3", "deepseek_v31"], [*DEEPSEEK, *tags()])
TOKENS |= dict.fromkeys(["hermes", "qwen3_coder"], tags("tool_call"))
TOKENS |= {
    "kimi_k2": [*(f"<|tool_{word}|>" for word in KIMI), *tags()],
    "kimi_k3": ["<|open|>", "<|close|>", "<|sep|>"],
    "glm47": tags("tool_call", "arg_key", "arg_value"),
    "hy_v4": tags("tool_calls", "tool_call", "arg_key", "arg_value"),
}
CONTENT, REASONING, CALL = range(3)


def write_model(folder, name, tokens, special=False):
    """A model that writes gibberish, in a vocabulary that has these tokens."""
    toy_model.write_checkpoint(folder, OWN[name].source)
    tokenizer = toy_model.make_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=special) for text in tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    (folder / "config.json").write_text(json.dumps(toy_model.CONFIG | {"vocab_size": size}))
    return tokenizer


# The parser, whole and cut at every byte.


@pytest.fixture
def parse(build_dir, tmp_path):
    """In a reply, « and » enclose what the model spells byte by byte."""
    with chat_driver(build_dir) as ask:

        def function(name, reply, tokens=None, as_plain_text=False, **fields):
            tokenizer = write_model(tmp_path, name, TOKENS[name] if tokens is None else tokens)
            sources = []
            for index, run in enumerate(re.split("[«»]", reply)):
                for piece in re.split(f"({'|'.join(map(re.escape, TOKENS[name]))})", run):
                    is_real = index % 2 == 0 and piece in TOKENS[name] and tokenizer.token_to_id(piece)
                    sources += [tokenizer.token_to_id(piece if is_real else "a")] * len(piece.encode())
            fields |= {} if as_plain_text else {"text_tokens": sources}
            texts = {"messages": json.dumps(QUESTION), "tools": json.dumps(TOOLS)}
            reply = re.sub("[«»]", "", reply)
            answer = ask(folder=str(tmp_path), add_generation_prompt=True, reply=reply, **texts, **fields)
            assert answer.get("cuts_agree"), answer
            return [(kind, json.loads(text) if kind == CALL else text) for kind, text, *_ in answer["parts"]]

        yield function


def whole_reply(name):
    """It has every marker of the format."""
    text = generated_text(OWN[name], turn("R", "C", ("weather", {"zip": "1"})))
    return text if name == "kimi_k3" or text.startswith("<think>") else "<think>" + text


def quoting(name, text, arguments):
    """A reply that quotes `text` in its reasoning, its content, and its arguments wherever they have @."""
    return generated_text(OWN[name], turn("@", "@", ("weather", arguments))).replace("@", f"«{text}»")


@pytest.mark.parametrize("held", [0, 90])
@pytest.mark.parametrize("name", TOKENS)
def test_a_whole_reply_can_be_quoted_anywhere(parse, name, held):
    """Less what JSON would escape, and Qwen3-Coder's end of a value, which has no token."""
    text = whole_reply(name)
    if name in ("deepseek_v3", "deepseek_v31", "kimi_k2", "hermes", "qwen3_coder"):
        text = re.sub('["\n]|</parameter>', "", text)
    parts = parse(name, quoting(name, text, {"text": "@", "zip": "@"}), held_call_bytes=held)
    assert parts == [(REASONING, text), (CONTENT, text), (CALL, {"text": text, "zip": text})]


@pytest.mark.parametrize("name", TOKENS)
def test_keys_and_json_values_can_quote(parse, name):
    text = "".join(TOKENS[name])
    key = "k" if name == "qwen3_coder" else text  # whose keys end at the first >
    assert parse(name, quoting(name, text, {key.replace(text, "@"): "a", "hours": ["@"]}))[2] == (
        CALL,
        {key: "a", "hours": [text]},
    )


def test_a_call_may_become_long_inside_a_quotation(parse):
    reply = quoting("deepseek_v41", "｜DSML｜", {"text": "@@"})
    for held in range(62, 84):
        assert parse("deepseek_v41", reply, held_call_bytes=held)[2] == (CALL, {"text": "｜DSML｜" * 2})


@pytest.mark.parametrize("held", [0, 70])
@pytest.mark.parametrize("comma", ["", ","])
def test_kimis_json_element_can_quote(parse, held, comma):
    text = "<|close|>json<|sep|><|close|>call<|sep|>"
    reply = (
        '<|close|>think<|sep|><|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
        f'<|open|>json type="object"<|sep|>{{"text": "«{text}»"{comma}}}{text}<|close|>tools<|sep|>'
    )
    assert parse("kimi_k3", reply, held_call_bytes=held) == [(CALL, {"text": text})]


def test_hermes_arguments_can_quote_before_the_name(parse):
    reply = '<tool_call>{"arguments": {"text": "«</tool_call>»"}, "name": "weather"}</tool_call>'
    assert parse("hermes", reply) == [(CALL, {"text": "</tool_call>"})]


def test_a_mended_call_keeps_its_quotations(parse):
    close = "</｜DSML｜ parameter>"
    reply = quoting("deepseek_v41", close, {"text": "@."}).replace(f".{close}", ".")
    assert parse("deepseek_v41", reply, ended_by_model=True)[2] == (CALL, {"text": f"{close}."})
    lapse = (
        f'</think><｜DSML｜ calls><｜DSML｜ invoke name="weather">{{"text": "«{close}»"}}</｜DSML｜ invoke>'
    )
    assert parse("deepseek_v41", lapse) == [(CALL, {"text": close})]


def test_a_marker_needs_all_of_its_tokens(parse):
    reply = "a<|close|>think«<|sep|>»b«<|close|>»think<|sep|>c«<|close|>»"
    assert parse("kimi_k3", reply) == [(REASONING, re.sub("[«»]", "", reply))]


def test_either_parser_alone_knows_the_tokens(parse):
    expected = [(REASONING, "a</think>b"), (CONTENT, "c")]
    assert parse("deepseek_v41", "a«</think>»b</think>c", tool_call_parser="none") == expected
    assert parse("glm47", "a«</think>»b</think>c", tool_call_parser="none") == expected
    call = generated_text(OWN["deepseek_v41"], turn("", "", ("weather", {})))
    assert parse("deepseek_v41", f"«{call}»", reasoning_parser="none") == [(CONTENT, call)]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("deepseek_v41", {"tokens": []}),
        ("deepseek_v41", {"as_plain_text": True}),
    ],
    ids=["a vocabulary without the tokens", "plain text"],
)
def test_elsewhere_spelled_markers_count(parse, name, fields):
    parts = parse(name, f"«{whole_reply(name)}»", **fields)
    assert parts == [(REASONING, "R"), (CONTENT, "C"), (CALL, {"zip": "1"})]


# A scripted model.

THOUGHT = ["It ends at <", "/think>,", " STOP", " here."]
ANSWER = 'Write <｜DSML｜ calls>\n<｜DSML｜ invoke name="write">\n</｜DSML｜ invoke> for it.'
FILE = 'a</｜DSML｜ parameter>\n<｜DSML｜ parameter name="text" string="true">'
FILE += "b</｜DSML｜ parameter>\n</｜DSML｜ invoke>"
CALLS = [
    *("\n\n<", "｜DSML｜", " calls>\n<", "｜DSML｜", ' invoke name="write">\n<', "｜DSML｜"),
    *(' parameter name="text" string="true">', FILE, "</", "｜DSML｜", " parameter>\n</", "｜DSML｜"),
    *(" invoke>\n</", "｜DSML｜", " calls>"),
]
EXPECTED = ("".join(THOUGHT), ANSWER, {"text": FILE})
GREEDY = {"temperature": 0, "presence_penalty": 2}


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quoting")
    toy_model.write_scripted_checkpoint(
        folder, OWN["deepseek_v41"].source, [[*THOUGHT, "</think>", ANSWER, *CALLS]]
    )
    with Server(build_dir, folder, *toy_model.FLAGS) as running:
        yield running


def write_tool(text=TEXT, **more):
    return {"name": "write", "parameters": record(text=text), **more}


@pytest.mark.parametrize(
    ("function", "fields"),
    [
        (write_tool(), {}),
        (write_tool(), {"stop": ["STOP", "> for you"]}),
        (write_tool(), {"thinking_token_budget": 4}),
        (write_tool(strict=True), {}),
        (write_tool(TEXT | {"minLength": 1}, strict=True), {}),
    ],
    ids=["free", "stop strings", "budget", "strict", "strict with a limit"],
)
def test_chat_completions(server, function, fields):
    body = {"messages": QUESTION, "tools": [{"function": function}], "max_tokens": 60} | GREEDY | fields
    whole = [server.post(CHAT, **body)["choices"][0]["message"]]
    events = re.findall(
        r"^data: (\{.*)", server.http.post(CHAT, json=body | {"stream": True}).text, re.MULTILINE
    )
    for messages in whole, [json.loads(data)["choices"][0]["delta"] for data in events]:
        texts = ["".join(each.get(key) or "" for each in messages) for key in ("reasoning", "content")]
        calls = [call["function"]["arguments"] for each in messages for call in each.get("tool_calls") or []]
        assert (*texts, json.loads("".join(calls))) == EXPECTED


def test_messages_and_responses(server):
    tools = [{"name": "write", "input_schema": write_tool()["parameters"]}]
    thought, text, call = server.post(
        "/v1/messages", messages=QUESTION, tools=tools, max_tokens=60, **GREEDY
    )["content"]
    assert (thought["thinking"], text["text"], call["input"]) == EXPECTED
    thought, text, call = server.post(
        "/v1/responses", input="Hi", tools=[write_tool(type="function")], **GREEDY
    )["output"]
    assert (
        thought["content"][0]["text"],
        text["content"][0]["text"],
        json.loads(call["arguments"]),
    ) == EXPECTED


def test_a_budget_runs_on_through_a_quotation(server):
    reply = server.post(CHAT, messages=QUESTION, thinking_token_budget=3, max_tokens=5, **GREEDY)
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("".join(THOUGHT[:3]), ANSWER)


@pytest.mark.parametrize(
    ("name", "quotation", "close"),
    [
        ("deepseek_v41", ["</t", "hink>,"], ["</think>"]),
        ("kimi_k3", ["<|close|>thi", "nk<|sep|>,"], ["<|close|>", "think", "<|sep|>"]),
    ],
)
def test_run_and_llm(build_dir, tmp_path, name, quotation, close):
    opening = ["<|open|>", "response", "<|sep|>"] if name == "kimi_k3" else []
    script = ["Say ", *quotation, " now.", *close, *opening, "[1, 2]"]
    prompts_end = opening[-1:]  # is a piece too, which must lead to the first
    toy_model.write_scripted_checkpoint(tmp_path, OWN[name].source, [prompts_end + script])
    thought = f"Say {''.join(quotation)} now."
    form = StructuredOutputsParams(json={"type": "array"})
    with LLM(tmp_path, device="cpu", threads=1, max_model_len=1024) as llm:
        params = SamplingParams(structured_outputs=form, max_tokens=len(script), n=2, **GREEDY)
        (result,) = llm.chat(QUESTION, params)
    assert [(output.reasoning, output.text) for output in result.outputs] == [(thought, "[1, 2]")] * 2
    length = str(script.index(close[-1]) + 1)
    command = [
        build_dir / "latens",
        "run",
        tmp_path,
        *toy_model.FLAGS,
        "--temperature=0",
        "--max-tokens",
        length,
        "Hi",
    ]
    printed = subprocess.check_output(command, env=environment(), timeout=PATIENCE, text=True)
    assert printed.rstrip() == f"<think>\n{thought}\n</think>"


# Grammars.


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", TOKENS)
def test_a_forced_call_has_the_real_tokens_though_the_model_would_spell_them(
    build_dir, tmp_path, name, special
):
    tokenizer = write_model(tmp_path, name, TOKENS[name], special)
    real = [tokenizer.token_to_id(text) for text in TOKENS[name]]
    function = {"name": "f", "parameters": record(text={"enum": ["x", "y"]})}
    with Server(build_dir, tmp_path, *toy_model.FLAGS, "--load-format", "dummy") as running:
        choices = running.post(
            CHAT,
            messages=QUESTION,
            tools=[{"function": function}],
            tool_choice={"type": "function", "function": {"name": "f"}},
            logit_bias=dict.fromkeys(real, -50),
            thinking_token_budget=2,
            return_token_ids=True,
            n=8,
            seed=0,
        )["choices"]
    for choice in choices:
        assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["text"] in ("x", "y")
        text = tokenizer.decode(choice["token_ids"], skip_special_tokens=False)
        assert [*map(choice["token_ids"].count, real)] == [*map(text.count, TOKENS[name])]
