"""A real instruction model, fetched from the Hub as a user would."""

import subprocess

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


def test_run_streams_an_answer(build_dir):
    command = [build_dir / "latens", "run", NAME, QUESTIONS[0], "--temperature", "0", "--max-tokens", "16"]
    assert "Paris" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
