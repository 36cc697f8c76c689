/* The prompt format that Moonshot publishes with Kimi-K3 (encoding_k3.py), as a template. Its markup, XTML,
 * has three tokens for brackets: <|open|>message role="user"<|sep|>Hi<|close|>message<|sep|>. The loader
 * sets `efforts`, of which Kimi-K3.1 has one more. */
#include "text/chat/chat.h"

/* The encoder tokenises the value of an attribute by itself, and likewise each part of a content. */
#define ATTRIBUTE(key, value)                \
    " " key "=\"" LT_TOKEN_BREAK "{{ " value \
    " | replace('&', '&amp;') | replace('\"', '&quot;') }}" LT_TOKEN_BREAK "\""
#define OPEN(tag) "<|open|>" tag "<|sep|>"
#define CLOSE(tag) "<|close|>" tag "<|sep|>"
#define END_MESSAGE CLOSE("message") "<|end_of_msg|>"
#define NOTE(type, text) OPEN("message role=\"system\" type=\"" type "\"") text END_MESSAGE
#define FENCED(value) "```json\n{{ " value " | tojson(separators=(',', ':'), sort_keys=true) }}\n```"
#define INVOKED(setting) "The system is invoked with `" setting "`.\n"
#define RAW_JSON                                                                                    \
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional " \
    "formatting."

// clang-format off
const char lt_kimi_k3_template[] =
    "{% set thinks = thinking if thinking is defined else enable_thinking | default(true) %}"
    "{% set effort = thinking_effort | default(reasoning_effort) | default('max') %}"
    "{% set state = namespace(calls=[], answered=0, run=[]) %}"

    "{% macro content(m) %}"
        "{% for text in m.content_texts or [m.content] %}{{ text }}" LT_TOKEN_BREAK "{% endfor %}"
    "{% endmacro %}"

    "{% macro call_element(f, index) %}"
        OPEN("call" ATTRIBUTE("tool", "f.name") " index=\"{{ index }}\"")
        "{% if f.broken_arguments %}"
            OPEN("json type=\"object\"") "{{ f.broken_arguments }}" CLOSE("json")
        "{% else %}{% for key, v in f.arguments | items %}"
            "{% set type = 'string' if v is string else 'boolean' if v is boolean else 'null' if v is none "
                "else 'number' if v is number else 'object' if v is mapping else 'array' %}"
            OPEN("argument" ATTRIBUTE("key", "key") " type=\"{{ type }}\"")
            "{{ v if v is string else v | tojson }}" CLOSE("argument")
        "{% endfor %}{% endif %}"
        CLOSE("call")
    "{% endmacro %}"

    "{% macro reply(m) %}"
        "{% if thinks %}"
            OPEN("think") "{{ m.reasoning_content if m.reasoning_content | trim }}" CLOSE("think")
        "{% endif %}"
        OPEN("response") "{{ content(m) }}" CLOSE("response")
        "{% if m.tool_calls %}"
            OPEN("tools")
            "{% for c in m.tool_calls %}{{ call_element(c.function, loop.index) }}{% endfor %}"
            CLOSE("tools")
        "{% endif %}"
    "{% endmacro %}"

    /* A result is bound to its call by its place. So a run of them is sorted, if all their ids are known.
     * One whose call a client has trimmed away is of the tool "unknown"; the publisher's encoder fails. */
    "{% macro results(run) %}"
        "{% set places = {} %}{% set sorted = [] %}"
        "{% for c in state.calls if c.id is defined %}{% set _ = places.setdefault(c.id, (loop.index0, c)) %}"
        "{% endfor %}"
        "{% for m in run if m.tool_call_id is defined and m.tool_call_id in places %}"
            "{% set place, c = places[m.tool_call_id] %}"
            "{% set _ = sorted.append(dict(m, place=place, tool=c.function.name)) %}"
        "{% endfor %}"
        "{% for m in (sorted | sort(attribute='place') if sorted | length == run | length else run) %}"
            "{% set tool = m.tool if m.tool is string else m.name if m.name is defined "
                "else state.calls[state.answered].function.name if state.answered < state.calls | length "
                "else 'unknown' %}"
            "{% set state.answered = state.answered + 1 %}"
            OPEN("message role=\"tool\"" ATTRIBUTE("tool", "tool") " index=\"{{ state.answered }}\"")
            "{{ content(m) }}" END_MESSAGE
        "{% endfor %}"
    "{% endmacro %}"

    "{% if tools %}"
        NOTE("tool-declare",
             "# Tools\nHere are the available tools, described in JSONSchema.\n\n" FENCED("tools"))
    "{% endif %}"
    "{% if thinks and effort is not none %}"
        "{% if effort not in efforts %}"
            "{{ raise_exception('Kimi-K3 has no reasoning effort ' ~ effort ~ '; use ' ~ efforts[:-1] | join(', ') ~ ' or max') }}"
        "{% endif %}"
        NOTE("thinking-effort",
             "`thinking_effort` guides on how much to think in your thinking channel (not including the "
             "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
             "Now the system is invoked with `thinking_effort={{ effort }}`.")
    "{% endif %}"

    "{% for m in messages %}"
        "{% if m.role == 'tool' %}"
            "{% set _ = state.run.append(m) %}"
            "{% if loop.last or loop.nextitem.role != 'tool' %}"
                "{{ results(state.run) }}{% set state.run = [] %}"
            "{% endif %}"
        "{% elif m.role == 'system' and m.tools %}"
            NOTE("tool-declare",
                 "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
                 "You have access to all existing and extended tools.\n"
                 "Here are the specs for the extended tools.\n\n" FENCED("m.tools"))
        "{% elif m.role in ['system', 'user', 'assistant'] %}"
            OPEN("message role=\"{{ m.role }}\"{% if m.name %}" ATTRIBUTE("name", "m.name") "{% endif %}")
            "{{ reply(m) if m.role == 'assistant' else content(m) }}" END_MESSAGE
            "{% if m.role == 'assistant' %}"
                "{% set state.calls = m.tool_calls or [] %}{% set state.answered = 0 %}"
            "{% endif %}"
        "{% else %}"
            "{{ raise_exception('Kimi-K3 has no role ' ~ m.role) }}"
        "{% endif %}"
    "{% endfor %}"

    /* These notes hold for one reply, so the next turn does not start with them. */
    "{% if add_generation_prompt %}"
        "{% if tool_choice == 'required' %}"
            NOTE("tool-choice", INVOKED("tool_choice=required") "You MUST call tools in the next message.")
        "{% elif tool_choice == 'none' %}"
            NOTE("tool-choice",
                 INVOKED("tool_choice=none") "You MUST NOT call any tools in the next message.")
        "{% endif %}"
        "{% set form = response_format if response_format is mapping else {} %}"
        "{% if form.type == 'json_object' %}"
            NOTE("response-format", INVOKED("response_format=json_object") RAW_JSON)
        "{% elif form.type == 'json_schema' %}"
            NOTE("response-format",
                 INVOKED("response_format=json_schema") RAW_JSON
                 "\nThe JSON data must match the following schema:\n"
                 FENCED("(form.json_schema or form).schema | default(none)"))
        "{% endif %}"
        OPEN("message role=\"assistant\"") OPEN("{{ 'think' if thinks else 'response' }}")
    "{% endif %}";
// clang-format on
