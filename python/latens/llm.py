"""Offline batches, with the names of vLLM's `LLM`. This needs no PyTorch."""

import contextlib
import ctypes
import itertools
import json
import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref
from dataclasses import dataclass, field, replace
from typing import Any

from latens import _structs
from latens._native import Error, c_string, call, create, exception, int32, int32_array, library, refuse

_ADD_SPECIAL_TOKENS = 1
_FINISH_REASONS = {1: "stop", 2: "length"}
_PART_REASONING = 1
_POLL_MS = 100  # how soon Ctrl-C is noticed

Prompt = str | Sequence[int]
Message = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form of a reply. Give one of these."""

    json: str | Mapping[str, Any] | None = None  # a JSON Schema, or its text
    json_object: bool = False


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. None takes the checkpoint's generation_config.json, or else leaves the feature off."""

    n: int = 1
    max_tokens: int | None = 16  # None: up to the model's length
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives come with each token's
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    structured_outputs: StructuredOutputsParams | None = None


Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None  # each starts with the token chosen
    finish_reason: str = ""  # "stop" or "length"
    stop_reason: str | int | None = None  # the one of `stop` or `stop_token_ids` that ended it
    reasoning: str = ""  # of a structured chat reply, whose `text` is then only the JSON


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput] = field(default_factory=list)
    prompt_logprobs: list[dict[int, float] | None] | None = None  # the first token has none
    num_cached_tokens: int = 0


@dataclass
class _Item:
    """One prompt of a batch, ready to be submitted."""

    result: RequestOutput
    params: SamplingParams
    stable_count: int = 0
    constraint: ctypes.c_void_p | None = None
    parsing: tuple[object, object] = None, None  # the prompt and reply format of a structured chat reply


def _log(_: object, level: int, line: bytes) -> None:
    logging.getLogger("latens").log(logging.WARNING if level else logging.INFO, line.decode(errors="replace"))


_OBSERVER = _structs.Observer(log=_structs.LogFunction(_log))


@contextlib.contextmanager
def _options(given: Mapping[str, object]) -> Iterator[ctypes.c_void_p]:
    options = create(library.latens_options_create, byref(_OBSERVER))
    try:
        for name, value in given.items():
            if value is not None:
                text = json.dumps(value) if isinstance(value, bool | dict | list) else str(value)
                call(library.latens_options_set, options, c_string(name, name), c_string(name, text))
        yield options
    finally:
        library.latens_options_destroy(options)


def _match(prompts: Sequence[Any], given: Params) -> Iterator[tuple[Any, SamplingParams]]:
    all_params = given if isinstance(given, Sequence) else [given or SamplingParams()] * len(prompts)
    if len(all_params) != len(prompts):
        raise refuse("sampling_params", f"has {len(all_params)} entries for {len(prompts)} prompts")
    return zip(prompts, all_params, strict=True)


def _response_format(params: SamplingParams) -> dict[str, Any] | None:
    """As the server takes it, which is also how templates know it."""
    form = params.structured_outputs
    if form is None:
        return None
    if (form.json is not None) == form.json_object:
        raise refuse("structured_outputs", "needs either json or json_object")
    if form.json_object:
        return {"type": "json_object"}
    try:
        schema = json.loads(form.json) if isinstance(form.json, str) else form.json
    except ValueError as error:
        raise refuse("structured_outputs", f"has a schema that is not valid JSON: {error}") from None
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _constrain(item: _Item, held: contextlib.ExitStack) -> _Item:
    """The constraint lasts until `held` closes."""
    if form := _response_format(item.params):
        schema = form.get("json_schema", {"schema": {"type": "object"}})["schema"]
        demands = _structs.Demands(ctypes.sizeof(_structs.Demands), json.dumps(schema).encode())
        item.constraint = create(library.latens_constraint_create, byref(demands), *item.parsing)
        held.callback(library.latens_constraint_destroy, item.constraint)
    return item


def _split_off_reasoning(item: _Item, completion: CompletionOutput) -> None:
    parser = create(library.latens_parser_create, *item.parsing)
    try:
        text, completion.text = completion.text.encode(), ""
        call(library.latens_parser_push, parser, text, ctypes.c_size_t(len(text)), True)
        for index in itertools.count():
            if not (part := library.latens_parser_part(parser, ctypes.c_size_t(index))):
                break
            name = "reasoning" if part.contents.kind == _PART_REASONING else "text"
            setattr(completion, name, ctypes.string_at(part.contents.text, part.contents.length).decode())
    finally:
        library.latens_parser_destroy(parser)


def _set_sampling(request: _structs.Request, params: SamplingParams, choice: int) -> None:
    for name in ("max_tokens", "min_tokens", "top_k", "logprobs", "prompt_logprobs"):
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
    if params.seed is not None:
        request.has_seed, request.seed = True, params.seed + choice
    if choice:
        request.prompt_logprobs = -1


def _set_lists(request: _structs.Request, params: SamplingParams) -> None:
    stop = [params.stop] if isinstance(params.stop, str) else params.stop or []
    request.stop = (ctypes.c_char_p * len(stop))(*(c_string("stop", text) for text in stop))
    request.stop_count = len(stop)
    stop_tokens = int32_array("stop_token_ids", params.stop_token_ids or [])
    request.stop_token_ids, request.stop_token_count = stop_tokens, len(stop_tokens)
    biases = [
        _structs.LogitBias(int32("logit_bias", t), bias) for t, bias in (params.logit_bias or {}).items()
    ]
    request.logit_bias, request.logit_bias_count = (_structs.LogitBias * len(biases))(*biases), len(biases)
    salt = params.cache_salt.encode()
    request.cache_salt, request.cache_salt_length = salt, len(salt)


def _read_logprobs(entries: Any, count: int) -> list[dict[int, float]]:
    return [
        {e.token: e.logprob} | {e.top_tokens[i]: e.top_logprobs[i] for i in range(e.top_count)}
        for e in entries[:count]
    ]


def _add_output(output: _structs.Output, result: RequestOutput, completion: CompletionOutput) -> None:
    if output.error:
        raise exception(output.error.contents)
    completion.text += ctypes.string_at(output.text, output.text_length).decode()
    completion.token_ids += output.tokens[: output.token_count]
    if completion.logprobs is not None:
        completion.logprobs += _read_logprobs(output.logprobs, output.token_count)
    if output.prompt_logprobs:
        result.prompt_logprobs = [None, *_read_logprobs(output.prompt_logprobs, output.prompt_count - 1)]
    if completion.index == 0:
        result.num_cached_tokens = output.cached_count
    if output.finish:
        completion.finish_reason = _FINISH_REASONS[output.finish]
    if output.stop_string or output.stop_token >= 0:
        completion.stop_reason = output.stop_string.decode() if output.stop_string else output.stop_token


class LLM:
    """A loaded model: a folder, or a Hub repository name. Options are the engine's flags, as in
    `LLM(model, max_model_len=4096)`. Threads may share one, and take turns."""

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        with _options(options) as handle:
            self._engine = create(library.latens_engine_create, c_string("model", os.fspath(model)), handle)
        self._close = weakref.finalize(self, library.latens_engine_destroy, self._engine)
        self._turn = threading.Lock()

    def close(self) -> None:
        """Frees the model now, and not when the object is collected."""
        with self._turn:
            self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
    ) -> list[RequestOutput]:
        """Continues one prompt or several, each text or token ids, as one batch. The results are in order."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and not hasattr(prompts[0], "__len__"))
        several = [prompts] if single else prompts
        with self._use() as held:
            items = [
                _Item(self._encode(prompt), params) for prompt, params in _match(several, sampling_params)
            ]
            return self._run([_constrain(item, held) for item in items])

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, in OpenAI's format, through the checkpoint's template."""
        conversations = [messages] if messages and isinstance(messages[0], Mapping) else messages
        source = None if chat_template is None else c_string("chat_template", chat_template)
        with self._use() as held:
            folder = library.latens_engine_describe(self._engine).contents.folder
            chat = create(library.latens_chat_load, folder, self._tokenizer("messages"), source)
            held.callback(library.latens_chat_destroy, chat)
            return self._run(
                [
                    self._render(chat, held, params, each, tools, chat_template_kwargs or {})
                    for each, params in _match(conversations, sampling_params)
                ]
            )

    @contextlib.contextmanager
    def _use(self) -> Iterator[contextlib.ExitStack]:
        with self._turn, contextlib.ExitStack() as held:
            if not self._close.alive:
                raise Error("the LLM is closed")
            yield held

    def _tokenizer(self, param: str) -> ctypes.c_void_p:
        tokenizer = library.latens_engine_describe(self._engine).contents.tokenizer
        if not tokenizer:
            raise refuse(param, "cannot be text, since this checkpoint has no tokenizer")
        return ctypes.c_void_p(tokenizer)

    def _encode(self, prompt: Prompt) -> RequestOutput:
        if not isinstance(prompt, str):
            return RequestOutput(None, list(int32_array("prompts", prompt)))
        text, tokens, count = prompt.encode(), ctypes.POINTER(ctypes.c_int32)(), ctypes.c_size_t()
        arguments = text, ctypes.c_size_t(len(text)), _ADD_SPECIAL_TOKENS, byref(tokens), byref(count)
        call(library.latens_tokenizer_encode, self._tokenizer("prompts"), *arguments)
        result = RequestOutput(prompt, tokens[: count.value])
        library.latens_free(tokens)
        return result

    @staticmethod
    def _render(
        chat: ctypes.c_void_p,
        held: contextlib.ExitStack,
        params: SamplingParams,
        messages: object,
        tools: object,
        variables: Mapping[str, Any],
    ) -> _Item:
        if form := _response_format(params):
            variables = {**variables, "response_format": form}
        texts = [None if part is None else json.dumps(part).encode() for part in (messages, tools, variables)]
        conversation = _structs.Conversation(ctypes.sizeof(_structs.Conversation), *texts, True)
        handle = create(library.latens_chat_render, chat, byref(conversation))
        held.callback(library.latens_prompt_destroy, handle)
        prompt = ctypes.cast(handle, ctypes.POINTER(_structs.Prompt)).contents
        text = ctypes.string_at(prompt.text, prompt.text_length).decode()
        item = _Item(RequestOutput(text, prompt.tokens[: prompt.token_count]), params, prompt.stable_count)
        if form:
            reply_format = _structs.ReplyFormat(ctypes.sizeof(_structs.ReplyFormat), b"none")
            call(library.latens_chat_reply_format, chat, byref(reply_format))
            item.parsing = handle, byref(reply_format)
            if reply_format.has_special_tokens:
                item.params = replace(params, skip_special_tokens=False)
        return _constrain(item, held)

    def _submit(self, item: _Item, choice: int) -> int:
        tokens, params = item.result.prompt_token_ids, item.params
        request, request_id = _structs.Request(), ctypes.c_uint64()
        library.latens_request_init(self._engine, byref(request), ctypes.c_size_t(ctypes.sizeof(request)))
        request.prompt, request.prompt_count = int32_array("prompts", tokens), len(tokens)
        request.stable_count, request.constraint = item.stable_count, item.constraint
        _set_sampling(request, params, choice)
        _set_lists(request, params)
        call(library.latens_engine_submit, self._engine, byref(request), byref(request_id))
        return request_id.value

    def _run(self, items: list[_Item]) -> list[RequestOutput]:
        running: dict[int, tuple[RequestOutput, CompletionOutput]] = {}
        try:
            for item in items:
                result, params = item.result, item.params
                if params.n < 1:
                    raise refuse("n", f"must be at least 1, not {params.n}")
                for choice in range(params.n):
                    completion = CompletionOutput(
                        choice, logprobs=None if params.logprobs in (None, -1) else []
                    )
                    result.outputs.append(completion)
                    running[self._submit(item, choice)] = result, completion
            while running:
                self._take_output(running)
        finally:
            for request_id in running:
                library.latens_engine_cancel(self._engine, ctypes.c_uint64(request_id))
        for item in items:
            for completion in item.result.outputs if item.parsing[0] else ():
                _split_off_reasoning(item, completion)
        return [item.result for item in items]

    def _take_output(self, running: dict[int, tuple[RequestOutput, CompletionOutput]]) -> None:
        """Outputs of a batch that failed or was interrupted are dropped."""
        pointer = library.latens_engine_next(self._engine, _POLL_MS)
        try:
            if pointer and (output := pointer.contents).id in running:
                _add_output(output, *running[output.id])
                if output.finish:
                    del running[output.id]
        finally:
            library.latens_output_destroy(pointer)
