/* The prompt formats that DeepSeek publishes with V4 and V4.1 (encoding/), as one template. The loader sets
 * `v41`.
 *
 * It departs from the encoders where they would lose or garble instructions. An earlier developer message is
 * never dropped. V4 has no marker for a later system message, so one is refused here, and history.c folds it
 * into a turn.
 *
 * Where the encoders differ, it follows the publisher's library, deepseek-recipe. A function is shown as its
 * name, description and parameters alone, where vLLM shows every field that is not null. The tools stand at
 * the start even if the only system message comes later, where vLLM moves them to that one and loses the
 * prefix. */
#include "text/chat/chat.h"

#define OPEN(tag) "<｜DSML｜{{ space }}" tag
#define CLOSE(tag) "</｜DSML｜{{ space }}" tag ">"
#define SECTION "{{ 'calls' if v41 else 'tool_calls' }}"

/* The assistant's text keeps the tokens that point into images: once replaced, they are the template's own.
 */
#define AS_TOKEN(tag) " | replace('<｜" tag "｜>', '<｜" tag "｜>')"
#define AS_TOKENS(tag) AS_TOKEN(tag) AS_TOKEN("/" tag)
#define GROUNDING AS_TOKENS("ref") AS_TOKENS("box") AS_TOKENS("point") AS_TOKENS("polygon")
#define GROUNDED(text) "{{ " text GROUNDING " if " text " and '｜>' in " text " else " text " }}"

/* A line break directly after a block tag is dropped, so those are written as expressions. */
// clang-format off
const char lt_deepseek_v4_template[] =
    "{% set space = ' ' if v41 else '' %}"
    "{% set effort = reasoning_effort if reasoning_effort is defined and reasoning_effort is not none else 'high' %}"
    "{% set thinks = (thinking or enable_thinking or (thinking is undefined and enable_thinking is undefined)) "
        "and effort != 'none' %}"
    "{% set state = namespace(last_user=-1, places={}, turn=[], ordered=[], loaded=[], "
        "keeps_reasoning=tools or not drop_thinking | default(true)) %}"

    "{% macro effort_paragraph() %}{% if v41 %}"
        "{% set level = effort if effort is integer else "
            "{'low': 50, 'high': 75, 'xhigh': 75, 'max': 100}.get(effort, 0) %}"
        "{% if level < 1 or level > 100 %}"
            "{{ raise_exception('the reasoning effort must be low, high, max or an integer from 1 to 100') }}"
        "{% endif %}"
        "Reasoning Effort: {{ level }} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
    "{% elif effort == 'max' %}"
        "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
        "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively "
        "decompose the problem into its most fundamental components, trace every causal chain to its root, and "
        "resolve the underlying cause rather than any surface symptom.\n"
        "Do not stop reasoning until you have independently verified the solution from multiple angles and are "
        "certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
    "{% elif effort in ['high', 'xhigh'] or effort not in ['minimal', 'low', 'medium'] %}"
        "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
        "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root "
        "cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial "
        "scenarios.\n"
        "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
        "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
    "{% endif %}{% endmacro %}"

    "{% macro schema_of(f) %}"
        "{{ {'name': f.name, 'description': f.description or '', 'parameters': f.parameters or {}} | tojson }}"
    "{% endmacro %}"

    "{% macro declare(tools, schema) %}{% if tools %}"
        "{{ '\\n\\n' }}## Tools\n\n"
        "You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "
        "\"" OPEN(SECTION) ">\" block like the following:\n\n"
        OPEN(SECTION) ">\n"
        OPEN("invoke name=\"$TOOL_NAME\">\n")
        OPEN("parameter name=\"$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE") CLOSE("parameter") "\n"
        "...\n"
        CLOSE("invoke") "\n"
        OPEN("invoke name=\"$TOOL_NAME2\">\n")
        "...\n"
        CLOSE("invoke") "\n"
        CLOSE(SECTION) "\n\n"
        "String parameters should be specified as is and set `string=\"true\"`. For all other types (numbers, "
        "booleans, arrays, objects), pass the value in JSON format and set `string=\"false\"`.\n\n"
        "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside "
        "<think>...</think> BEFORE any tool calls or final response.\n\n"
        "Otherwise, output directly after </think> with tool calls or final response.\n\n"
        "### Available Tool Schemas\n\n"
        "{% for tool in tools %}{{ schema_of(tool.function) }}\n{% endfor %}"
        "{{ '\\n' }}You MUST strictly follow the above defined tool name and parameter schemas to invoke tool "
        "calls.\n"
    "{% endif %}{% if schema %}"
        "{{ '\\n\\n' }}## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
        "{{ schema | tojson }}"
    "{% endif %}{% endmacro %}"

    /* What follows the message at `index` when the assistant is to answer it. */
    "{% macro open_reply(m, index) %}"
        "{% if m.task %}"
            "{{ '<｜Assistant｜>' ~ ('<think>' if thinks else '</think>') if m.task == 'action' }}"
            "{{ {'action': '<｜action｜>', 'query': '<｜query｜>', 'authority': '<｜authority｜>', "
                "'domain': '<｜domain｜>', 'title': '<｜title｜>', 'read_url': '<｜read_url｜>'}.get(m.task) "
                "or raise_exception('there is no task ' ~ m.task) }}"
        "{% elif m.role != 'latest_reminder' and (index or not v41 or m.role != 'system') %}"
            "<｜Assistant｜>"
            "{{ '<think>' if thinks and (state.keeps_reasoning or index >= state.last_user) else '</think>' }}"
        "{% endif %}"
    "{% endmacro %}"

    /* Users' and tools' messages in a row make one turn, in which results take the order of their calls. */
    "{% for m in messages %}"
        "{% if m.role in ['user', 'developer'] or (m.role == 'system' and loop.index0 if v41 else m.role == 'tool') %}"
            "{% set state.last_user = loop.index0 %}"
        "{% endif %}"
        "{% if m.tools %}{% set state.keeps_reasoning = true %}{% endif %}"
        "{% if m.tool_calls %}{% set state.places = {} %}"
            "{% for c in m.tool_calls if c.id %}{% set _ = state.places.update({c.id: loop.index0}) %}{% endfor %}"
        "{% endif %}"
        "{% if m.role == 'tool' %}"
            "{% set _ = state.turn.append((state.places.get(m.tool_call_id | default(''), 0), loop.index0)) %}"
        "{% endif %}"
        "{% if state.turn and (loop.last or loop.nextitem.role not in ['user', 'tool']) %}"
            "{% set _ = state.ordered.extend(state.turn | sort) %}{% set state.turn = [] %}"
        "{% endif %}"
    "{% endfor %}"
    "{% set _ = state.ordered.reverse() %}"

    "{% set has_system = messages[0].role == 'system' %}"
    "<｜begin▁of▁sentence｜>"
    "{{ '<｜System｜>' if v41 and (thinks or has_system or tools) }}"
    "{{ effort_paragraph() if thinks }}"
    "{{ declare(tools, none) if not has_system }}"
    "{% for given in messages %}"
        "{% set m = messages[state.ordered.pop()[1]] if given.role == 'tool' else given %}"
        "{% set text = m.content_texts | join('\\n\\n') if m.content_texts else m.content %}"
        "{% set before = {} if loop.first else loop.previtem %}"
        "{% if m.role in ['user', 'tool'] %}"
            "{{ '\\n\\n' if before.role in ['user', 'tool'] and not before.task else '<｜User｜>' }}"
            "{% if m.role == 'tool' %}<tool_result>{{ text }}</tool_result>{% else %}{{ text }}{% endif %}"
        "{% elif m.role == 'assistant' %}"
            "{% if thinks and not before.task and (state.keeps_reasoning or loop.index0 > state.last_user) %}"
                GROUNDED("m.reasoning_content") "</think>"
            "{% endif %}"
            GROUNDED("text")
            "{% if m.tool_calls %}"
                "{{ '\\n\\n' }}" OPEN(SECTION) ">\n"
                "{% for c in m.tool_calls %}"
                    OPEN("invoke name=\"{{ c.function.name }}\">\n")
                    "{% for key, v in c.function.arguments | items %}"
                        OPEN("parameter name=\"{{ key }}\" string=\"{{ (v is string) | tojson }}\">")
                        "{{ v if v is string else v | tojson }}" CLOSE("parameter") "\n"
                    "{% else %}{{ '\\n' }}{% endfor %}"
                    CLOSE("invoke") "\n"
                "{% endfor %}"
                CLOSE(SECTION)
            "{% endif %}"
            "<｜end▁of▁sentence｜>"
        "{% elif m.role == 'system' %}"
            "{% if not loop.first %}{{ '<｜System｜>' if v41 else raise_exception('a late system message') }}{% endif %}"
            "{{ text }}{{ declare(loop.first and tools or m.tools, m.response_format) }}"
        "{% elif m.role == 'developer' %}"
            "<｜User｜>{{ text }}{{ declare(m.tools, m.response_format) }}"
        "{% elif m.role == 'latest_reminder' %}"
            "<｜latest_reminder｜>{{ text }}"
        "{% else %}"
            "{{ raise_exception('DeepSeek-V4 has no role ' ~ m.role) }}"
        "{% endif %}"
        "{% set _ = state.loaded.extend(given.updated_tools or []) if v41 %}"
        "{% if state.loaded and (loop.last or m.role == 'system' or loop.nextitem.role not in ['user', 'tool']) %}"
            "{{ '<｜System｜>' if m.role != 'system' }}{{ '\\n\\n' }}### Updated Tool Schemas\n\n"
            "{% for f in state.loaded %}{{ '\\n' if not loop.first }}{{ schema_of(f) }}{% endfor %}"
            "{% set state.loaded = [] %}"
        "{% endif %}"
        "{% if not loop.last and m.role != 'assistant' and loop.nextitem.role in ['assistant', 'latest_reminder'] "
                "and (v41 or m.role != 'system' or loop.nextitem.role == 'assistant') %}"
            "{{ open_reply(given, loop.index0) }}"
        "{% endif %}"
    "{% endfor %}"

    "{% if add_generation_prompt and (v41 or messages[-1].role != 'assistant') %}"
        "{{ open_reply(messages[-1], messages | length - 1) }}"
    "{% endif %}";
// clang-format on
