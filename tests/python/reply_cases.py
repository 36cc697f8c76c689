"""Assistant turns, and the text that a model generates for them: what jinja2 renders from its template."""

import json
from typing import NamedTuple

from chat_support import reference

PROPERTIES = {
    "text": {"type": "string"},
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "hours": {"type": "array"},
    "near": {"type": "object"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": SCHEMA}}
    for name in ("weather", "my-clock.v2")
]
ARGUMENTS = {"text": '  x\n"é" \\', "zip": "10001", "days": 10, "hours": [], "near": {"lat": 1.0, "ok": None}}
QUESTION = [{"role": "user", "content": "Will it rain?"}]
THINKING = {"enable_thinking": True}


class Template(NamedTuple):
    source: str
    parser: str
    reasons: bool  # and shows the reasoning in its history
    variables: dict = THINKING


def own_template(parser, call, section=("", ""), between="", opening="<think>", breaks=("", "", "", "")):
    """A short template for one format. `breaks` go after <think>, around </think>, and before the calls."""
    a, b, c, d = (f"{{{{ {json.dumps(text)} }}}}" for text in breaks)
    source = (
        "{{ tools | tojson if tools and not hide_tools }}{% for m in messages %}<|turn|>{{ m.role }}:"
        f"{{% if m.role == 'assistant' %}}<think>{a}{{{{ m.reasoning }}}}{b}</think>{c}{{% endif %}}"
        f"{{{{ m.tool_call_id }}}}{{{{ m.content }}}}{{% if m.tool_calls %}}{d}{section[0]}"
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{{{{ {json.dumps(between)} if not loop.first }}}}{call}{{% endfor %}}{section[1]}{{% endif %}}"
        f"<|end|>{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant:{opening}{{% endif %}}"
    )
    return Template(source, parser, reasons=True)


def each_argument(text):
    value = "{{ v if v is string else v | tojson }}"
    return "{% for k, v in f.arguments | items %}" + text.replace("VALUE", value) + "{% endfor %}"


JSON = "{{ f.arguments | tojson }}"
DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
DSML_CALL = (
    '<｜DSML｜invoke name="{{ f.name }}">\n'
    + each_argument(
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">VALUE</｜DSML｜parameter>\n'
    )
    + "</｜DSML｜invoke>\n"
)
GLM_CALL = (
    "<tool_call>{{ f.name }}"
    + each_argument("<arg_key>{{ k }}</arg_key><arg_value>VALUE</arg_value>")
    + "</tool_call>"
)
XTML = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}"
    "<|open|>think<|sep|>{{ m.reasoning }}<|close|>think<|sep|>"
    "<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>"
    "{% if m.tool_calls %}<|open|>tools<|sep|>{% for c in m.tool_calls %}{% set f = c.function %}"
    '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>'
    + each_argument(
        """<|open|>argument key="{{ k }}" type="{{ 'string' if v is string else 'object' if v is mapping """
        """else 'number' if v is number else 'array' }}"<|sep|>VALUE<|close|>argument<|sep|>"""
    )
    + "<|close|>call<|sep|>{% endfor %}<|close|>tools<|sep|>{% endif %}<|close|>message<|sep|>"
    "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:<|open|>think<|sep|>{% endif %}"
)
OWN = {
    template.parser: template
    for template in [
        own_template(
            "deepseek_v3",
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
            + JSON
            + "\n```<｜tool▁call▁end｜>",
            DEEPSEEK,
            between="\n",
        ),
        own_template(
            "deepseek_v31",
            "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>",
            DEEPSEEK,
        ),
        *(
            own_template(
                name, DSML_CALL, (f"<｜DSML｜{tag}>\n", f"</｜DSML｜{tag}>"), breaks=("", "", "", "\n\n")
            )
            for name, tag in [("deepseek_v32", "function_calls"), ("deepseek_v4", "tool_calls")]
        ),
        own_template(
            "deepseek_v41",
            DSML_CALL.replace("｜DSML｜", "｜DSML｜ "),
            ("<｜DSML｜ calls>\n", "</｜DSML｜ calls>"),
            breaks=("", "", "", "\n\n"),
        ),
        own_template("hy_v4", GLM_CALL, ("<tool_calls>", "</tool_calls>")),
        own_template(
            "kimi_k2",
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
            ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            opening="",
        ),
        Template(XTML, "kimi_k3", reasons=True),
        own_template("glm47", GLM_CALL),
        own_template(
            "hermes",
            '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + JSON + "}\n</tool_call>",
            between="\n",
            opening="",
            breaks=("\n", "\n", "\n\n", "\n"),
        ),
        own_template(
            "qwen3_coder",
            "<tool_call>\n<function={{ f.name }}>\n"
            + each_argument("<parameter={{ k }}>\nVALUE\n</parameter>\n")
            + "</function>\n</tool_call>",
            between="\n",
            opening="<think>\n",
            breaks=("\n", "\n", "\n\n", "\n\n"),
        ),
    ]
}

NOT_THINKING = {"enable_thinking": False}
PUBLISHED = {
    "deepseek-v3.1": ("deepseek-ai-DeepSeek-V3.1", "deepseek_v31", False, NOT_THINKING),
    "deepseek-v3.2": ("deepseek-ai-DeepSeek-V3.2", "deepseek_v32", True),
    "kimi-k2": ("moonshotai-Kimi-K2", "kimi_k2", False),
    "kimi-k2-instruct": ("Kimi-K2-Instruct", "kimi_k2", False),
    "kimi-k2-thinking": ("Kimi-K2-Thinking", "kimi_k2", True),
    "glm-4.6": ("GLM-4.6", "glm47", True),
    "glm-4.6-not-thinking": ("GLM-4.6", "glm47", False, NOT_THINKING),
    "glm-4.7": ("GLM-4.7-Flash", "glm47", True),
    "glm-4.7-not-thinking": ("GLM-4.7-Flash", "glm47", False, NOT_THINKING),
    "qwen-3": ("Qwen-Qwen3-0.6B", "hermes", True),
    "qwen-3-not-thinking": ("Qwen-Qwen3-0.6B", "hermes", False, NOT_THINKING),
}


def find_template(request, name):
    if name in OWN:
        return OWN[name]
    file, *rest = PUBLISHED[name]
    path = request.getfixturevalue("data_dir") / "templates" / f"{file}.jinja"
    return Template(path.read_text(encoding="utf-8"), *rest)


def turn(reasoning, content, *calls):
    """`calls` are (name, arguments)."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    for index, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": arguments}
        message.setdefault("tool_calls", []).append({"id": f"functions.{name}:{index}", "function": function})
    return message


def generated_text(template, message):
    """What follows the prompt of QUESTION, up to the token that ends the turn."""
    variables = {"tools": TOOLS, "bos_token": "<|begin|>", **template.variables}
    prompt = reference(template.source, variables | {"messages": QUESTION, "add_generation_prompt": True})
    whole = reference(template.source, variables | {"messages": [*QUESTION, message]})
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt)
    for end in ("<|end|>", "<|im_end|>", "<|im_end|>\n", "<｜end▁of▁sentence｜>"):
        text = text.removesuffix(end)
    return text
