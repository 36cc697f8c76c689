"""Replies to reasoning, content and calls. jinja2 renders an assistant's turn, and the parser must give it
back, whole and cut at every byte."""

import json
import random
import re

import pytest
from chat_support import chat_driver
from reply_cases import ARGUMENTS, OWN, PUBLISHED, QUESTION, TOOLS, find_template, generated_text, turn

CONTENT, REASONING, CALL, BROKEN_CALL = range(4)
TWO_CALLS = [("weather", ARGUMENTS), ("my-clock.v2", {})]
MARKERS = (
    "<tool_call></tool_call></think></arg_value>.</parameter>.</｜DSML｜parameter>."
    "<|tool_call_end|><｜tool▁call▁end｜><|close|>argument<|sep|>."
)
HERMES, GLM, KIMI = (OWN[name].source for name in ("hermes", "glm47", "kimi_k2"))
GOOD = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
GOOD_PART = [CALL, '{"a": 1}', "f", ""]


@pytest.fixture(scope="module")
def ask(build_dir, toy_checkpoint):
    with chat_driver(build_dir) as function:

        def parse_reply(source, reply, messages=QUESTION, tools=TOOLS, variables=None, **fields):
            texts = {"messages": messages, "tools": tools, "variables": variables or {}}
            fields |= {key: json.dumps(value) for key, value in texts.items()}
            fields["add_generation_prompt"] = "continue_final_message" not in fields
            answer = function(folder=str(toy_checkpoint), source=source, reply=reply, **fields)
            assert answer.get("cuts_agree"), (answer.get("error"), reply)
            return answer

        yield parse_reply


@pytest.fixture(scope="module")
def parse(ask):
    """Parts as (kind, text) or, for a call, [kind, arguments, name, id]."""
    return lambda *args, **fields: [
        part if part[0] >= CALL else tuple(part[:2]) for part in ask(*args, **fields)["parts"]
    ]


@pytest.fixture(params=[*OWN, *PUBLISHED])
def template(request):
    return find_template(request, request.param)


def as_turn(parts):
    reasoning, content = ("".join(p[1] for p in parts if p[0] == kind) for kind in (REASONING, CONTENT))
    return turn(reasoning, content, *((p[2], json.loads(p[1])) for p in parts if p[0] == CALL))


def assert_reads_back(ask, template, message, **fields):
    answer = ask(template.source, generated_text(template, message), variables=template.variables, **fields)
    assert json.dumps(as_turn(answer["parts"])) == json.dumps(message)  # which tells 1 from 1.0 and true
    return answer


def test_a_turn_is_read_back(ask, template):
    reasoning = "First <b>.\n\nThen 你好." if template.reasons else ""
    for content, calls in [
        ("It is 3 < 4.\n\n🦊 <tool", []),
        ("", TWO_CALLS),
        ("Let me\nlook.", TWO_CALLS[:1]),
        ("", [("weather", {"text": MARKERS, "zip": ""})]),
    ]:
        shown = calls or "last_non_tool_call" not in template.source  # Kimi drops an answer's reasoning
        answer = assert_reads_back(ask, template, turn(reasoning if shown else "", content, *calls))
        assert answer["tool_call_parser"] == template.parser
        assert answer["reasoning_parser"] != "none" or not template.reasons


@pytest.mark.parametrize("name", OWN)
def test_only_the_templates_own_line_breaks_are_dropped(ask, name):
    assert_reads_back(ask, OWN[name], turn("\n a \n", "\n\n b\n\n\n", *TWO_CALLS))


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("held", [0, 256])
def test_two_calls_of_100_kb(ask, name, held):
    calls = [("weather", {"text": letter * 25_000}) for letter in ('a"\n<', "🦊")]
    assert_reads_back(ask, OWN[name], turn("r", "", *calls), held_call_bytes=held)


@pytest.mark.parametrize("name", OWN)
def test_a_held_call_that_is_cut_short_is_content(parse, name):
    text = generated_text(OWN[name], turn("r", "Look.", ("weather", {"zip": "1", "days": 2})))
    first = text.index("weather" if name == "kimi_k3" else "ook.")  # test_kimi_k3.py cuts its other tags
    for end in range(first, text.index("2", text.index("days")) + 2):
        content = text[text.index("Look.") : end].replace("<|close|>response<|sep|>", "")
        assert parse(OWN[name].source, text[:end], held_call_bytes=256) == [
            (REASONING, "r"),
            (CONTENT, content),
        ]


@pytest.mark.parametrize("name", OWN)
def test_a_long_call_grows_and_is_broken_until_its_end(parse, name):
    arguments = {
        "text": "first " * 20 + MARKERS + "🦊\n",
        **{k: v for k, v in ARGUMENTS.items() if k != "text"},
    }
    text, whole = (
        generated_text(OWN[name], turn("r", "", ("weather", arguments))),
        json.dumps(arguments, ensure_ascii=False),
    )
    seen = []
    for end in [*range(text.index("first") + 120, len(text), 23), len(text)]:
        kind, so_far, function, _ = parse(OWN[name].source, text[:end], held_call_bytes=120)[1]
        assert whole.startswith(so_far) and function == "weather"
        assert kind == (CALL if so_far == whole else BROKEN_CALL)
        seen.append(so_far)
    assert seen[0].startswith('{"text": "' + "first " * 20) and seen[-1] == whole


@pytest.mark.parametrize("name", OWN)
def test_mangled_replies_give_only_valid_or_broken_calls(parse, name):
    text = generated_text(OWN[name], turn("r", "c", ("weather", {"zip": "1", "hours": [2]}), ("f", {})))
    generator = random.Random(name)
    for held in [0, 50, 90] * 15:
        a, b, c, d = (generator.randrange(len(text)) for _ in range(4))
        noise = generator.choice(["", '"', "\\", "\0", "\ufeff", "\n"])
        for part in parse(OWN[name].source, text[:a] + noise + text[b:c] + text[d:], held_call_bytes=held):
            assert part[1] and (held or part[0] != BROKEN_CALL)
            assert part[0] != CALL or (part[2] and isinstance(json.loads(part[1]), dict))


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ('<tool_call>{"arguments":{"a":1e400} ,"name":"f"}</tool_call>', [[CALL, '{"a":1e400}', "f", ""]]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', [GOOD_PART]),
        ('<tool_call>{"name": "f"}</tool_call>\n', [[CALL, "{}", "f", ""]]),
        (GOOD.removesuffix("</tool_call>"), [GOOD_PART]),
        (f"a{GOOD} b", [(CONTENT, "a"), GOOD_PART, (CONTENT, " b")]),
        (f"Use <tool_call> so:\n{GOOD}", [(CONTENT, "Use <tool_call> so:"), GOOD_PART]),
        *(
            (f"{bad}\n{GOOD}", [(CONTENT, bad), GOOD_PART])
            for bad in [GOOD.replace("1", "one"), GOOD.replace('{"a": 1}', "[1]"), GOOD.replace('"f"', '""')]
        ),
        (f"<think>{GOOD}</think>", [(REASONING, GOOD)]),
        ("\n<think>\nunfinished\n", [(REASONING, "unfinished\n")]),
        ("<think>\n\n</think>\n\na", [(CONTENT, "a")]),
        (" a <think>b</think>", [(CONTENT, " a <think>b</think>")]),
        ("<thin", [(CONTENT, "<thin")]),
        ("", []),
    ],
)
def test_replies_off_the_usual_path(parse, reply, parts):
    assert parse(HERMES, reply) == parts


def test_kimi_keeps_its_ids_and_may_leave_reasoning_open(parse):
    call = "<|tool_call_begin|> functions.a.b:7 <|tool_call_argument_begin|> {} <|tool_call_end|>"
    reply = f"<think>r<|tool_calls_section_begin|> {call} <|tool_calls_section_end|>"
    assert parse(KIMI, reply) == [(REASONING, "r"), [CALL, "{}", "a.b", "functions.a.b:7"]]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 7\n", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "12345678901234567890123", 12345678901234567890123),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"oneOf": [{"const": "1"}, {"type": "array"}]}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 50}, "1", 1),
        *(
            ({"anyOf": [{"type": "string"}, other]}, text, value)
            for other, text, value in [
                ({"type": "integer", "maximum": 9}, "9", 9),
                ({"type": "integer", "maximum": 9}, "10", "10"),
                ({"const": False}, "true", "true"),
                ({"type": "array", "items": {"type": "string", "pattern": "^a"}}, '["ab"]', ["ab"]),
                ({"type": "array", "items": {"type": "string", "pattern": "^a"}}, '["b"]', '["b"]'),
                ({"type": "object", "required": ["k"]}, "{}", "{}"),
            ]
        ),
        ({"enum": ["1", 2]}, "1", "1"),
        (
            {"type": ["string", "integer"], "maximum": 9, "maxLength": 1},
            "10",
            10,
        ),  # which suits in neither way
        (None, "1", 1),
        (None, " 1", " 1"),
        (None, "True", "True"),
    ],
)
def test_the_schema_types_a_bare_value(parse, schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Zip": {"type": "string"}}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = f"</think><tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    (call,) = parse(GLM, reply, tools=tools)
    assert repr(json.loads(call[1])) == repr({"a": value})


def test_the_prompt_decides_where_a_reply_starts(parse):
    source = "{{ '<think>' if false }}{% for m in messages %}{{ m.content }}{% endfor %}"
    reasons, answers = [(REASONING, "a"), (CONTENT, "b")], [(CONTENT, "a</think>b")]
    assert parse(source, "a</think>b", messages=[{"role": "user", "content": "<think>"}]) == answers
    for start, parts in [("<think>so", reasons), ("<think>so</think>so", answers), ("so", answers)]:
        messages = [*QUESTION, {"role": "assistant", "content": start}]
        assert parse(source, "a</think>b", messages=messages, continue_final_message=True) == parts
    assert parse(source, "a</think>b", reasoning_parser="deepseek_r1") == reasons
    assert parse(source + "</think>", "a</think>b", reasoning_parser="deepseek_r1") == answers


def test_names_override_the_template(ask, parse):
    reply = f"<think>a</think>{GOOD}"
    plain = ask("{{ messages[0].content }}", reply)
    assert (plain["tool_call_parser"], plain["reasoning_parser"]) == ("none", "none")
    assert parse(HERMES, reply, tool_call_parser="none", reasoning_parser="none") == [(CONTENT, reply)]
    assert parse("{{ messages[0].content }}", reply, tool_call_parser="hermes", reasoning_parser="qwen3") == [
        (REASONING, "a"),
        GOOD_PART,
    ]


def test_a_template_that_shows_calls_only_without_content(ask):
    """As DeepSeek-V3's and R1's do, which also join the arguments to a string."""
    call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>"
    source = (
        "{% for m in messages %}{% if m.content is none %}<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}"
        + call.replace("NAME", "{{ c.function.name }}").replace(
            "ARGUMENTS", "{{ '' + c.function.arguments }}"
        )
        + "{% endfor %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    answer = ask(source, "", messages=[*QUESTION, turn("", "", ("f", '{"a":1}'))])
    assert answer["tool_call_parser"] == "deepseek_v3"
    assert answer["text"].endswith(call.replace("NAME", "f").replace("ARGUMENTS", '{"a":1}'))


# Calls that are nearly right, and calls in reasoning.

PATH = {"path": {"type": "string"}, "limit": {"type": "integer"}, "tags": {"type": "array"}}
FILE_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": fields, "required": required}},
    }
    for name, fields, required in [
        ("read_file", PATH, ["path"]),
        ("seek", PATH, ["path", "limit"]),
        ("mcp__fs__list", {"input": {}}, []),
        ("Run", {}, ["command"]),
        ("run", {}, ["command"]),
    ]
]
TAGS = {"K": "<arg_key>", "k": "</arg_key>", "V": "<arg_value>", "v": "</arg_value>"}


def glm(body):
    return "glm47", "<tool_call>" + re.sub(r"\[(.)\]", lambda tag: TAGS[tag[1]], body) + "</tool_call>"


def kimi(arguments, name="functions.read_file:0"):
    call = f"<|tool_call_begin|>{name}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    return "kimi_k2", f"<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>"


def dsml(*parameters, close="</｜DSML｜invoke>\n"):
    body = "".join(f"<｜DSML｜parameter name={text}</｜DSML｜parameter>\n" for text in parameters)
    call = f'<｜DSML｜invoke name="read_file">\n{body}{close}'
    return "deepseek_v32", f"<｜DSML｜function_calls>\n{call}</｜DSML｜function_calls>"


def changed(case, old, new):
    return case[0], case[1].replace(old, new)


READ = ("read_file", {"path": "TEXT"})
SEEK = ("seek", {"path": "TEXT", "limit": 5})


def hermes(members, end="</tool_call>"):
    return "hermes", "<tool_call>{" + members + "}" + end


NEARLY_RIGHT = [
    (hermes('"name": "read_file", "path": "TEXT"'), READ),
    (hermes('"path": "TEXT", "name": "read_file"', end=""), READ),
    (hermes('"type": "function", "id": "a", "name": "read_file", "path": "TEXT", "arguments": null'), READ),
    (hermes('"name": "read_file", "arguments": {}, "path": "TEXT"'), READ),
    (hermes('"name": "read_file", "args": {"path": "TEXT"}'), READ),
    (hermes("'name': 'read_file', 'path': 'TEXT'"), READ),
    (glm('{"name": "read_file", "path": "TEXT"}'), READ),
    (glm("read_file[K]path[k]TEXT[v]"), READ),
    (glm("read_file[K]path[V]TEXT[v]"), READ),
    (glm("read_filepath[k][V]TEXT[v]"), READ),
    (glm("read_file[K]path[k][V]TEXT"), READ),
    (glm("seek[K]path[k][V]TEXT[K]limit[k][V]5[v]"), SEEK),
    (glm("seek[K]path[k][V]TEXT[v][K]limit[k]5[v]"), SEEK),
    (glm("ReadFile[K]path[k][V]TEXT[v]"), READ),
    (glm("functions.read-file[K]path[k][V]TEXT[v]"), READ),
    (glm("list[K]input[k][V]TEXT[v]"), ("mcp__fs__list", {"input": "TEXT"})),
    (
        glm("read_file[K]path[k][V]TEXT[v][K]tags[k][V]['a', True,][v]"),
        ("read_file", {"path": "TEXT", "tags": ["a", True]}),
    ),
    (glm('read_file[K]arguments[k][V]{"path": "TEXT"}[v]'), READ),
    (kimi('{"path": "TEXT"}', "functions_read_file_1"), READ),
    (kimi('{"path": "TEXT"}', "call_7"), READ),
    (kimi('{"path": "TEXT\n\tb"}'), ("read_file", {"path": "TEXT\n\tb"})),
    (kimi(r'{"path": "TEXT\d"}'), ("read_file", {"path": r"TEXT\d"})),
    (kimi('{"path": "TEXT", }'), READ),
    (kimi('{"path": "TEXT"'), READ),
    (kimi('{"path": "TEXT"}}'), READ),
    (kimi("{'path': 'TEXT'}"), READ),
    (kimi(json.dumps('{"path": "TEXT"}')), READ),
    (kimi('```json\n{"path": "TEXT"}\n```'), READ),
    (kimi(json.dumps({"input": '{"path": "TEXT"}'})), READ),
    (("hermes", '<tool_call>{"name": "read_file", "arguments": {"path": "TEXT"}</tool_call>'), READ),
    (
        (
            "qwen3_coder",
            "<tool_call>\n<function=read_file>\n<parameter=path>\nTEXT\n</function>\n</tool_call>",
        ),
        READ,
    ),
    (dsml('"arguments" string="false">{"path": "TEXT"}'), READ),
    (dsml('"path">TEXT'), READ),
    (dsml('"path" string="false">"TEXT"'), READ),
    (dsml('"path" string="true">TEXT', '"limit" string="true">5'), ("read_file", SEEK[1])),
    (dsml('"path" string="true">TEXT', close=""), READ),
    (dsml(close='{"path": "TEXT"}\n</｜DSML｜invoke>\n'), READ),
    (glm('read_file\n{"path": "TEXT"}'), READ),
    (glm('{"name": "read_file", "arguments": {"path": "TEXT"}}'), READ),
    (("qwen3_coder", '<tool_call>\n<function=read_file>\n{"path": "TEXT"}\n</function>\n</tool_call>'), READ),
    (
        (
            "hermes",
            "<tool_call>```json\n{'name': 'read_file', 'arguments': {'path': 'TEXT'}}\n```</tool_call>",
        ),
        READ,
    ),
    (changed(kimi('{"path": "TEXT"}'), "<|tool_call_argument_begin|>", ""), READ),
    (changed(kimi('{"path": "TEXT"}'), "<|tool_call_end|><|tool_calls_section_end|>", ""), READ),
    (changed(glm("read_file[K]path[k][V]TEXT[v]"), "</tool_call>", ""), READ),
    (changed(glm("read_file[K]path[k][V]TEXT[v]"), "</tool_call>", "</tool_call>" * 2), READ),
    (changed(glm("read_file[K]path[k][V]TEXT[v]"), "<tool_call>", "<tool_call>" * 2), READ),
]


def calls_and_text(parse, name, reply, **fields):
    reply = "<think>" * (name in ("kimi_k2", "hermes")) + reply
    parts = parse(OWN[name].source, reply, tools=FILE_TOOLS, held_call_bytes=256, **fields)
    texts = ["".join(part[1] for part in parts if part[0] == kind) for kind in (REASONING, CONTENT)]
    return [(part[2], json.loads(part[1])) for part in parts if part[0] == CALL], *texts


@pytest.mark.parametrize(("case", "call"), NEARLY_RIGHT)
@pytest.mark.parametrize("text", ["a.txt", "long " * 60 + "one"], ids=["short", "long"])
def test_a_nearly_right_call_is_recovered(parse, case, call, text):
    reply = "</think>" + case[1].replace("TEXT", text)
    function, arguments = json.loads(json.dumps(call).replace("TEXT", text))
    assert calls_and_text(parse, case[0], reply, ended_by_model=True) == ([(function, arguments)], "", "")


@pytest.mark.parametrize(
    ("case", "calls"),
    [
        (glm("seek[K]path[k]a[v]"), []),  # which would lack a required argument
        (glm('seek{"path": "a"}'), []),
        (hermes('"name": "seek", "path": "a"'), []),
        (hermes('"name": "mcp__fs__list", "folder": "a"'), []),
        (hermes('"name": "mcp__fs__list", "folder": "a"', end=""), []),
        (hermes('"name": "unknown", "path": "a"'), []),
        (hermes('"name": "read_file", "name": "a"'), []),
        (hermes('"name": "mcp__fs__list", "id": "a"'), [("mcp__fs__list", {})]),
        (
            hermes('"name": "seek", "arguments": {"path": "a"}, "limit": 1, "why": 2'),
            [("seek", {"path": "a", "limit": 1})],
        ),
        (glm('read_file{"path": "a"} or so'), []),
        (glm('{"name": "unknown", "arguments": {"path": "a"}}'), []),
        (changed(glm("seek[K]path[k][V]a[v]"), "</tool_call>", ""), []),
        (changed(glm("mcp__fs__list"), "</tool_call>", ""), []),
        (changed(kimi('{"path": "a", "limit": 1'), "<|tool_call_end|><|tool_calls_section_end|>", ""), []),
        (glm("unknown[K]path[k]a[v]"), []),
        (glm("read_file[K]path a[v]"), []),
        (kimi(r'{"path": "C:\new\data"}'), []),
        (kimi('{"path": "a", "limit": '), []),
        (kimi('{"other": "a\nb"}'), []),
        (glm("RUN[K]command[k][V]a[v]"), [("RUN", {"command": "a"})]),
        (kimi('{"path": "a", "limit": 1}', "call_7"), [("call_7", {"path": "a", "limit": 1})]),
        (kimi('{"input": {}}', "functions.mcp__fs__list:0"), [("mcp__fs__list", {"input": {}})]),
        (
            glm("read_file[K]path[k][V]a[K]limit[k][V]5[v]"),
            [("read_file", {"path": "a<arg_key>limit</arg_key><arg_value>5"})],
        ),
    ],
)
def test_nothing_is_guessed(parse, case, calls):
    expected = (calls, "", "" if calls else case[1])
    assert calls_and_text(parse, case[0], "</think>" + case[1], ended_by_model=True) == expected


def test_a_reply_that_is_cut_off_is_not_recovered(parse):
    assert calls_and_text(parse, "glm47", "</think>" + glm("read_file[K]path[k][V]a")[1])[0] == []
    whole = glm("read_file[K]path[k][V]a[v]")[1]
    left_open = whole.removesuffix("</tool_call>")
    assert calls_and_text(parse, "glm47", "</think>" + left_open) == ([], "", left_open)
    assert calls_and_text(parse, "glm47", "</think>" + left_open + whole) == (
        [("read_file", {"path": "a"})] * 2,
        "",
        "",
    )


@pytest.mark.parametrize("name", [name for name in OWN if name != "kimi_k3"])
@pytest.mark.parametrize("text", ["a.txt", "long " * 60], ids=["short", "long"])
def test_calls_in_reasoning_are_found_and_no_tag_leaks(parse, name, text):
    call = ("read_file", {"path": text})
    markup = generated_text(OWN[name], turn("", "", call)).split("</think>")[1].strip()
    for reply, reasoning, content in [
        (f"So.{markup}", "So.", ""),
        (f"So.{markup}\n</think>", "So.", ""),
        (f"So.{markup}More.</think>Done.", "So.More.", "Done."),
        (f"So.{markup}</think>{markup}", "So.", ""),
    ]:
        assert calls_and_text(parse, name, reply) == ([call], reasoning, content)


@pytest.mark.parametrize("name", ["glm47", "hermes"])
@pytest.mark.parametrize(
    "mention", ["<tool_call>", '<tool_call> and " <arg_value>' + " so on" * 60, "<tool_call>x</tool_call>"]
)
def test_a_mention_in_reasoning_is_no_call(parse, name, mention):
    assert calls_and_text(parse, name, f"Use {mention}.</think>Done.") == ([], f"Use {mention}.", "Done.")


def test_the_type_of_a_bare_value_may_hang_on_a_later_one(parse):
    def alternative(kind, value):
        return {"properties": {"v": {"type": value}, "k": {"const": kind}, "text": {}}, "required": ["k"]}

    parameters = {"oneOf": [alternative("count", "integer"), alternative("text", "string")]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    for kind, value in [("count", 12), ("text", "12")]:
        reply = "</think>" + glm(f"f[K]v[k][V]12[v][K]text[k][V]{'a' * 300}[v][K]k[k][V]{kind}[v]")[1]
        (call,) = parse(GLM, reply, tools=tools, held_call_bytes=256)
        assert json.loads(call[1]) == {"v": value, "text": "a" * 300, "k": kind}
