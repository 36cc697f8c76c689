"""Turns a prompt and its SamplingParams into the C library's request."""

import contextlib
import ctypes
import itertools
import json
from collections.abc import Sequence
from ctypes import byref
from dataclasses import dataclass, field
from typing import Any

from latens import _structs
from latens._native import c_string, call, create, int32, int32_array, library, refuse
from latens.outputs import CompletionOutput, RequestOutput
from latens.sampling_params import SamplingParams, StructuredOutputsParams

_PART_REASONING = 1


@dataclass
class Item:
    """One prompt of a batch, ready to be submitted."""

    result: RequestOutput
    params: SamplingParams
    stable_count: int = 0
    constraint: ctypes.c_void_p | None = None
    parsing: tuple[object, object] = None, None  # the prompt and reply format of a constrained chat reply
    priority: int = 0
    text_tokens: dict[int, list[int]] = field(default_factory=dict)  # by reply, if it is to be parsed


@dataclass(kw_only=True)
class Tokenization:
    """vLLM's `tokenization_kwargs`."""

    add_special_tokens: bool = True  # to text that no chat template has written
    truncate_prompt_tokens: int | None = None  # -1: to the room beside `max_tokens`
    truncation_side: str = "left"

    def truncate(self, item: Item, context_length: int) -> None:
        tokens, limit = item.result.prompt_token_ids, self.truncate_prompt_tokens
        if limit == -1:
            limit = max(context_length - (item.params.max_tokens or 1), 1)
        if limit is not None and limit < 1 or self.truncation_side not in ("left", "right"):
            raise refuse(
                "tokenization_kwargs", "must keep at least one token, and cut on the left or the right"
            )
        if limit is not None and len(tokens) > limit:
            tokens[:] = tokens[:limit] if self.truncation_side == "right" else tokens[-limit:]
            item.stable_count = 0


def response_format(params: SamplingParams) -> dict[str, Any] | None:
    """As the server takes it, which is also how templates know it."""
    form = params.structured_outputs
    if form is None:
        return None
    if not isinstance(form, StructuredOutputsParams):
        raise refuse("structured_outputs", "must be a StructuredOutputsParams")
    if sum(each is not None for each in (form.json, form.json_object or None, form.regex, form.choice)) != 1:
        raise refuse("structured_outputs", "needs either json, json_object, regex or choice")
    if form.json is None:
        return {"type": "json_object"} if form.json_object else None
    try:
        schema = json.loads(form.json) if isinstance(form.json, str) else form.json
    except ValueError as error:
        raise refuse("structured_outputs", f"has a schema that is not valid JSON: {error}") from None
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _strings(param: str, texts: str | Sequence[str] | None) -> tuple[Any, int]:
    encoded = [c_string(param, text) for text in ([texts] if isinstance(texts, str) else texts or [])]
    return (ctypes.c_char_p * len(encoded))(*encoded), len(encoded)


def _demands(params: SamplingParams) -> _structs.Demands:
    demands = _structs.Demands(ctypes.sizeof(_structs.Demands))
    if form := response_format(params):
        demands.schema = json.dumps(
            form.get("json_schema", {"schema": {"type": "object"}})["schema"]
        ).encode()
    elif (structure := params.structured_outputs) and structure.regex is not None:
        demands.regex = c_string("structured_outputs", structure.regex)
    elif structure:
        if not structure.choice:
            raise refuse("structured_outputs", "has an empty choice")
        demands.choices, demands.choice_count = _strings("structured_outputs", structure.choice)
    if params.thinking_token_budget not in (None, -1):
        demands.has_thinking_budget = True
        demands.thinking_token_budget = int32("thinking_token_budget", params.thinking_token_budget)
    return demands


def is_constrained(params: SamplingParams) -> bool:
    return params.structured_outputs is not None or params.thinking_token_budget not in (None, -1)


def constrain(item: Item, held: contextlib.ExitStack) -> Item:
    """The constraint lasts until `held` closes."""
    if is_constrained(item.params):
        item.constraint = create(
            library.latens_constraint_create, byref(_demands(item.params)), *item.parsing
        )
        held.callback(library.latens_constraint_destroy, item.constraint)
    return item


def split_off_reasoning(item: Item, completion: CompletionOutput) -> None:
    parser = create(library.latens_parser_create, *item.parsing)
    try:
        text, completion.text = completion.text.encode(), ""
        tokens = int32_array("text_tokens", item.text_tokens.get(completion.index, []))
        call(library.latens_parser_push_generated, parser, text, tokens, ctypes.c_size_t(len(text)), True)
        for index in itertools.count():
            if not (part := library.latens_parser_part(parser, ctypes.c_size_t(index))):
                break
            name = "reasoning" if part.contents.kind == _PART_REASONING else "text"
            setattr(completion, name, ctypes.string_at(part.contents.text, part.contents.length).decode())
    finally:
        library.latens_parser_destroy(parser)


def _set_sampling(request: _structs.Request, params: SamplingParams) -> None:
    for name in ("n", "max_tokens", "min_tokens", "top_k", "logprobs", "prompt_logprobs"):
        if (value := getattr(params, name)) is not None:
            setattr(request, name, int32(name, value))
    for name in (
        "temperature",
        "top_p",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
    ):
        if (value := getattr(params, name)) is not None:
            if not hasattr(value, "__float__"):
                raise refuse(name, f"must be a number, not {value!r}")
            setattr(request, name, value)
    for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
        setattr(request, name, getattr(params, name))
    if params.seed is not None and params.seed != -1:
        request.has_seed, request.seed = True, params.seed
    if params.logprob_token_ids and params.logprobs is None:
        request.logprobs = 0


def _set_lists(request: _structs.Request, params: SamplingParams) -> None:
    request.stop, request.stop_count = _strings("stop", params.stop)
    request.bad_words, request.bad_word_count = _strings("bad_words", params.bad_words)
    if params.allowed_token_ids is not None and len(params.allowed_token_ids) == 0:
        raise refuse("allowed_token_ids", "must not be empty")
    for name in ("stop_token", "allowed_token", "logprob_token"):
        given = getattr(params, f"{name}_ids")
        tokens = int32_array(f"{name}_ids", [] if given is None else given)
        setattr(request, f"{name}_ids", tokens)
        setattr(request, f"{name}_count", len(tokens))
    biases = [
        _structs.LogitBias(int32("logit_bias", t), bias) for t, bias in (params.logit_bias or {}).items()
    ]
    request.logit_bias, request.logit_bias_count = (_structs.LogitBias * len(biases))(*biases), len(biases)
    salt = params.cache_salt.encode()
    request.cache_salt, request.cache_salt_length = salt, len(salt)


def make_request(engine: ctypes.c_void_p, item: Item) -> _structs.Request:
    tokens, request = item.result.prompt_token_ids, _structs.Request()
    library.latens_request_init(engine, byref(request), ctypes.c_size_t(ctypes.sizeof(request)))
    request.prompt, request.prompt_count = int32_array("prompts", tokens), len(tokens)
    request.stable_count, request.constraint = item.stable_count, item.constraint
    _set_sampling(request, item.params)
    request.priority = item.priority
    _set_lists(request, item.params)
    return request
