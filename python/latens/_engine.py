"""An engine in this process, which runs whole batches."""

import contextlib
import ctypes
import functools
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref
from dataclasses import replace
from typing import Any, TypeVar

from latens import _structs
from latens._native import c_string, call, create, exception, int32_array, library, refuse
from latens._requests import (
    Item,
    Tokenization,
    constrain,
    is_constrained,
    make_request,
    response_format,
    split_off_reasoning,
)
from latens.inputs import Prompt
from latens.logprobs import Logprob
from latens.outputs import CompletionOutput, RequestOutput
from latens.sampling_params import SamplingParams
from latens.tokenizer import Tokenizer, text_of

_FINISH_REASONS = {1: "stop", 2: "length"}
_POLL_MS = 100  # how soon Ctrl-C is noticed

_Input = TypeVar("_Input", covariant=True)
Batch = Sequence[tuple[_Input, SamplingParams, int]]  # each with its priority
Progress = Callable[[int, int], None]  # hears often how many replies are finished, and of how many


def _log(_: object, level: int, line: bytes) -> None:
    logging.getLogger("latens").log(logging.WARNING if level else logging.INFO, line.decode(errors="replace"))


_OBSERVER = _structs.Observer(log=_structs.LogFunction(_log))


@contextlib.contextmanager
def native_options(given: Mapping[str, object], quiet: bool = False) -> Iterator[ctypes.c_void_p]:
    options = create(library.latens_options_create, None if quiet else byref(_OBSERVER))
    try:
        for name, value in given.items():
            if value is not None:
                value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's, as a sweep gives
                text = json.dumps(value) if isinstance(value, bool | dict | list | tuple) else str(value)
                text = text.removeprefix("torch.") if name == "dtype" else text
                call(library.latens_options_set, options, c_string(name, name), c_string(name, text))
        yield options
    finally:
        library.latens_options_destroy(options)


def find_reply_format(chat: ctypes.c_void_p | None, reasoning_parser: str | None) -> _structs.ReplyFormat:
    """Without a `chat`, this only checks the parser's name."""
    parser = c_string("reasoning_parser", reasoning_parser) if reasoning_parser else None
    reply_format = _structs.ReplyFormat(ctypes.sizeof(_structs.ReplyFormat), b"none", parser)
    call(library.latens_chat_reply_format, chat, byref(reply_format))
    return reply_format


class Engine:
    def __init__(self, model: str, options: Mapping[str, object], chat_template: str | None) -> None:
        with native_options(options) as handle:
            self._handle = create(library.latens_engine_create, c_string("model", model), handle)
        info = library.latens_engine_describe(self._handle).contents
        self._tokenizer = Tokenizer(os.fsdecode(info.folder), chat_template) if info.tokenizer else None
        self._context_length, self._vocab_size = info.plan.contents.max_model_len, info.vocab_size
        self._token_text = functools.cache(self._tokenizer.decode) if self._tokenizer else lambda _: None

    def close(self) -> None:
        library.latens_engine_destroy(self._handle)

    def tokenizer_folder(self) -> str:
        return self._text("tokenizer").name_or_path

    def default_params(self) -> SamplingParams:
        request = make_request(self._handle, Item(RequestOutput(None, []), SamplingParams()))
        names = [
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "presence_penalty",
            "frequency_penalty",
            "repetition_penalty",
        ]
        return SamplingParams(**{name: getattr(request, name) for name in names})

    def reset_prefix_cache(self) -> None:
        library.latens_engine_reset_prefix_cache(self._handle)

    def generate(
        self, batch: Batch[Prompt], tokenization: Tokenization, progress: Progress
    ) -> list[RequestOutput]:
        with contextlib.ExitStack() as held:
            items = [self._encode(prompt, params, tokenization) for prompt, params, _ in batch]
            return self._run([constrain(item, held) for item in items], batch, tokenization, progress)

    def chat(
        self,
        batch: Batch[object],
        tokenization: Tokenization,
        settings: Mapping[str, Any],
        progress: Progress,
    ) -> list[RequestOutput]:
        with contextlib.ExitStack() as held:
            items = [self._render(held, messages, params, **settings) for messages, params, _ in batch]
            return self._run(items, batch, tokenization, progress)

    def _text(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise refuse(param, "cannot be text, since this checkpoint has no tokenizer")
        return self._tokenizer

    def _encode(self, prompt: Prompt, params: SamplingParams, tokenization: Tokenization) -> Item:
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        fields: dict[str, Any] = dict(prompt) if isinstance(prompt, Mapping) else {key: prompt}
        params = replace(params, cache_salt=fields.pop("cache_salt", None) or params.cache_salt)
        text, ids = fields.pop("prompt", None), fields.pop("prompt_token_ids", None)
        if unknown := [name for name, value in fields.items() if value is not None]:
            raise refuse("prompts", f"has {unknown[0]!r}, and Latens takes only text or token ids")
        if ids is not None:
            return Item(RequestOutput(text, list(int32_array("prompts", ids))), params)
        if not isinstance(text, str):
            raise refuse("prompts", "needs text in 'prompt', or 'prompt_token_ids'")
        return Item(
            RequestOutput(text, self._text("prompts").encode(text, tokenization.add_special_tokens)), params
        )

    def _render(
        self,
        held: contextlib.ExitStack,
        messages: object,
        params: SamplingParams,
        tools: object,
        template: str | None,
        variables: Mapping[str, Any],
        reasoning_parser: str | None,
        **settings: bool,
    ) -> Item:
        if form := response_format(params):
            variables = {**variables, "response_format": form}
        tokenizer = self._text("messages")
        prompt = tokenizer._render(held, template, (messages, tools, variables), settings)
        item = Item(
            RequestOutput(text_of(prompt), prompt.tokens[: prompt.token_count]), params, prompt.stable_count
        )
        if is_constrained(params):
            reply_format = find_reply_format(tokenizer._chat(template), reasoning_parser)
            item.parsing = byref(prompt), byref(reply_format)
            if reply_format.has_special_tokens and params.structured_outputs:
                item.params = replace(params, skip_special_tokens=False)
        return constrain(item, held)

    def _submit(self, item: Item) -> int:
        if item.params.n < 1:
            raise refuse("n", f"must be at least 1, not {item.params.n}")
        whole = {
            name: self._vocab_size
            for name in ("logprobs", "prompt_logprobs")
            if getattr(item.params, name) == -1
        }
        item.params = replace(item.params, **whole)
        request, request_id = make_request(self._handle, item), ctypes.c_uint64()
        if (room := self._context_length - request.prompt_count) > 0:  # vLLM's LLM stops there too
            request.max_tokens = min(request.max_tokens, room)
        call(library.latens_engine_submit, self._handle, byref(request), byref(request_id))
        item.result.request_id = str(request_id.value)
        for index in range(item.params.n):
            completion = CompletionOutput(index)
            if request.logprobs >= 0:
                completion.logprobs, completion.cumulative_logprob = [], 0.0
            item.result.outputs.append(completion)
        return request_id.value

    def _run(
        self, items: list[Item], batch: Batch[object], tokenization: Tokenization, progress: Progress
    ) -> list[RequestOutput]:
        running: dict[int, Item] = {}
        finished, total = 0, sum(item.params.n for item in items)
        try:
            for item, (_, _, priority) in zip(items, batch, strict=True):
                item.priority = priority
                tokenization.truncate(item, self._context_length)
                running[self._submit(item)] = item
            while finished < total:
                finished += self._take_output(running)
                progress(finished, total)
        finally:
            for request_id in running if finished < total else ():
                library.latens_engine_cancel(self._handle, ctypes.c_uint64(request_id))
        for item in items:
            for completion in (
                item.result.outputs if item.parsing[0] and item.params.structured_outputs else ()
            ):
                split_off_reasoning(item, completion)
        return [item.result for item in items]

    def _take_output(self, running: dict[int, Item]) -> bool:
        """Says whether a reply has finished. Drops the outputs of a failed or interrupted batch."""
        pointer = library.latens_engine_next(self._handle, _POLL_MS)
        try:
            if not pointer or (output := pointer.contents).id not in running:
                return False
            item = running[output.id]
            self._add_output(output, item, item.result.outputs[output.index])
            return bool(output.finish)
        finally:
            library.latens_output_destroy(pointer)

    def _read_logprobs(
        self, entries: Sequence[_structs.Logprobs], many: Any, count: int, likeliest: bool = True
    ) -> Iterator[dict[int, Logprob]]:
        """`many` is null, or has `count` alternatives for each entry."""
        for at, entry in enumerate(entries):
            values = {entry.token: Logprob(entry.logprob)}
            values[entry.token].rank = entry.rank or None
            pairs = list(zip(entry.top_tokens[: entry.top_count], entry.top_logprobs, strict=False))
            pairs += (
                (one.token, one.logprob) for one in (many[at * count : (at + 1) * count] if many else ())
            )
            for rank, (token, logprob) in enumerate(pairs, 1):
                value = values.setdefault(token, Logprob(logprob))
                value.rank = rank if likeliest else value.rank
            for token, value in values.items():
                value.decoded_token = self._token_text(token)
            yield values

    def _add_output(self, output: _structs.Output, item: Item, completion: CompletionOutput) -> None:
        if output.error:
            raise exception(output.error.contents)
        if item.params.detokenize:
            completion.text += ctypes.string_at(output.text, output.text_length).decode()
            if item.parsing[0]:
                item.text_tokens.setdefault(output.index, []).extend(output.text_tokens[: output.text_length])
        completion.token_ids += output.tokens[: output.token_count]
        if completion.logprobs is not None and completion.cumulative_logprob is not None:
            entries = output.logprobs[: output.token_count]
            likeliest = not item.params.logprob_token_ids
            completion.logprobs += self._read_logprobs(
                entries, output.alternatives, item.params.logprobs or 0, likeliest
            )
            completion.cumulative_logprob = sum(
                (entry.logprob for entry in entries), completion.cumulative_logprob
            )
        if output.prompt_logprobs:
            entries = output.prompt_logprobs[: output.prompt_count - 1]
            item.result.prompt_logprobs = [
                None,
                *self._read_logprobs(entries, output.prompt_alternatives, item.params.prompt_logprobs or 0),
            ]
        if completion.index == 0:
            item.result.num_cached_tokens = output.cached_count
        if output.finish:
            completion.finish_reason = _FINISH_REASONS[output.finish]
        if output.stop_string or output.stop_token >= 0:
            completion.stop_reason = output.stop_string.decode() if output.stop_string else output.stop_token
