"""A real instruction model, fetched from the Hub as a user would."""

import inspect
import json
import subprocess
import textwrap

import pytest

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 24
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about caches.",
    "def fibonacci(n):",
    "Translate 'good morning' into German.",
    "Was bedeutet naïve? 你好 🙂",
    "What is 1234567 + 7654321?",
    "List three prime numbers.\n\n  Indent them.",
    "Why is the sky blue? Answer in one line.",
    "Summarise: " + "The engine reads a prompt and answers one token at a time. " * 45,
    "Hi",
]


@pytest.mark.device
def test_greedy_output_equals_transformers(serve):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    torch.set_num_threads(1)
    with serve(NAME, "--max-num-batched-tokens", 256) as server:
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            length = inputs["input_ids"].shape[1]
            expected = model.generate(**inputs, max_new_tokens=STEPS, do_sample=False)[0, length:].tolist()
            fields = {"messages": messages, "temperature": 0, "max_tokens": STEPS, "return_token_ids": True}
            reply = server.post("/v1/chat/completions", **fields)
            assert reply["usage"]["prompt_tokens"] == length
            assert reply["choices"][0]["token_ids"] == expected
            assert reply["choices"][0]["message"]["content"] == tokenizer.decode(
                expected, skip_special_tokens=True
            )


@pytest.mark.device
def test_log_likelihood_equals_transformers(serve):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    text = inspect.getsource(textwrap)[:2400]
    with serve(NAME, "--max-num-batched-tokens", 256) as server:
        (choice,) = server.complete(text, max_tokens=0, echo=True, logprobs=0, return_token_ids=True)[
            "choices"
        ]
    tokens = torch.tensor(choice["prompt_token_ids"])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)(tokens[None]).logits[0]
    expected = -torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="none")
    errors = (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - expected).abs()
    print(f"{len(errors)} tokens: mean error {errors.mean():.2g}, largest {errors.max():.2g} nats")
    assert len(errors) > 512 and errors.max() < 0.002


def test_run_streams_an_answer(build_dir):
    command = [build_dir / "latens", "run", NAME, QUESTIONS[0], "--temperature", "0", "--max-tokens", "16"]
    assert "Paris" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


TOOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}'
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def weather_example(city):
    call = {"function": {"name": "weather", "arguments": {"city": city}}}
    return [
        {"role": "user", "content": f"Weather in {city}?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Rain."},
        {"role": "assistant", "content": f"Rain in {city}."},
    ]


def test_four_rounds_with_tools(serve):
    """The model was not trained on tools, so three examples teach it. The last two rounds are streamed."""
    messages = [message for city in ("Oslo", "Lima", "Cairo") for message in weather_example(city)]
    tools = [{"type": "function", "function": {"name": "weather"}}]
    usages = []

    def say(completions, message):
        messages.append(message)
        request = {"model": NAME, "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 40}
        if len(usages) >= 2:
            with completions.stream(**request, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = completions.create(**request)
        usages.append(reply.usage)
        messages.append(reply.choices[0].message.to_dict())
        return reply.choices[0].message

    with serve(NAME, "--chat-template", TOOL_TEMPLATE, "--threads", 1) as server:
        completions = server.client().chat.completions
        for city in ("Paris", "Tokyo"):
            (call,) = say(completions, {"role": "user", "content": f"Weather in {city}?"}).tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": city})
            answer = say(completions, {"role": "tool", "tool_call_id": call.id, "content": "Snow."})
            assert answer.content == f"Snow in {city}."
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    assert cached == [0, *(usage.total_tokens - 1 for usage in usages[:-1])]
