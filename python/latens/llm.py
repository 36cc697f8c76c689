"""Offline batches, with the names of vLLM's `LLM`. This needs no PyTorch."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from latens._engine import Batch, Engine, Progress, find_reply_format, native_options
from latens._native import Error, library, refuse
from latens._requests import Tokenization
from latens.inputs import Message, Prompt
from latens.outputs import RequestOutput
from latens.sampling_params import SamplingParams
from latens.tokenizer import Tokenizer

_BAR_CELLS = 24
_SPECULATIVE_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
Bar = bool | Callable[..., Any]  # True draws one on a terminal; a callable is tqdm, or like it


def _one_each(param: str, given: Any, count: int) -> Sequence[Any]:
    values = given if isinstance(given, Sequence) else [given] * count
    if len(values) != count:
        raise refuse(param, f"has {len(values)} entries for {count} prompts")
    return values


def _match(prompts: Sequence[Any], params: Params, priority: Priority) -> Batch[Any]:
    all_params = _one_each("sampling_params", SamplingParams() if params is None else params, len(prompts))
    priorities = _one_each("priority", 0 if priority is None else priority, len(prompts))
    return list(zip(prompts, all_params, priorities, strict=True))


@contextlib.contextmanager
def _progress_bar(bar: Bar, total: int) -> Iterator[Progress]:
    custom = bar(total=total, desc="Processed prompts") if callable(bar) else None
    drawn, shown = bar is True and sys.stderr.isatty(), 0

    def advance(done: int, _: int) -> None:
        nonlocal shown
        if done != shown and custom is not None:
            custom.update(done - shown)
        if done != shown and drawn:
            cells = "#" * (_BAR_CELLS * done // total)
            print(
                f"\rProcessed prompts [{cells:{_BAR_CELLS}}] {done}/{total}",
                end="",
                file=sys.stderr,
                flush=True,
            )
        shown = done

    try:
        yield advance
    finally:
        if custom is not None:
            custom.close()
        if drawn and shown:
            print(file=sys.stderr)


def _refuse_unless_none(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise refuse(name, "is not implemented")


def _start(model: str, options: dict[str, Any], chat_template: str | None) -> Any:
    for name, key in _SPECULATIVE_KEYS.items():
        if (value := options.pop(name, None)) is not None:
            options["speculative_config"] = (options.get("speculative_config") or {}) | {key: value}
    with native_options(options, quiet=True) as handle:
        ranks = library.latens_options_ranks(handle)
    if ranks == 1:
        return Engine(model, options, chat_template)
    from latens._ranks import RemoteEngine  # which also runs as a program, and so is not imported before

    return RemoteEngine(ranks, model, options, chat_template)


class LLM:
    """A loaded model: a folder, or a Hub repository name. Options are the engine's flags, as in
    `LLM(model, max_model_len=4096)`. Threads may share one, and take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        chat_template: str | os.PathLike[str] | None = None,
        reasoning_parser: str | None = None,  # for constrained chat replies; by default the template's
        served_model_name: object = None,  # without effect: vLLM's LLM only labels its metrics with it
        **options: object,
    ) -> None:
        find_reply_format(None, reasoning_parser)
        self._reasoning_parser = reasoning_parser
        template = None if chat_template is None else os.fspath(chat_template)
        if template is not None and "{{" not in template and "{%" not in template:
            template = Path(template).read_text("utf-8-sig")
        self._chat_template = template
        self._engine: Engine = _start(os.fspath(model), options, template)
        self._close = weakref.finalize(self, self._engine.close)
        self._turn = threading.Lock()
        self._tokenizer: Tokenizer | None = None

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
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Bar = True,
        lora_request: None = None,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues one prompt or several as one batch. The results are in order."""
        _refuse_unless_none(lora_request=lora_request)
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        are_token_ids = (
            len(listed) > 0 and hasattr(listed[0], "__index__") and not getattr(listed[0], "ndim", 0)
        )
        batch = _match([listed] if are_token_ids else listed, sampling_params, priority)
        with (
            self._use() as engine,
            _progress_bar(use_tqdm, sum(params.n for _, params, _ in batch)) as progress,
        ):
            return engine.generate(batch, Tokenization(**tokenization_kwargs or {}), progress=progress)

    def chat(
        self,
        messages: Iterable[Message] | Iterable[Iterable[Message]],
        sampling_params: Params = None,
        use_tqdm: Bar = True,
        lora_request: None = None,
        priority: Priority = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, in OpenAI's format, through the checkpoint's template."""
        _refuse_unless_none(lora_request=lora_request)
        if chat_template_content_format not in ("auto", "string"):
            raise refuse("chat_template_content_format", "must be auto or string")
        listed: list[Any] = list(messages)
        conversations = [listed] if listed and isinstance(listed[0], Mapping) else listed
        batch = _match([list(each) for each in conversations], sampling_params, priority)
        settings = dict(
            tools=tools,
            template=chat_template,
            variables=chat_template_kwargs or {},
            reasoning_parser=self._reasoning_parser,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        with (
            self._use() as engine,
            _progress_bar(use_tqdm, sum(params.n for _, params, _ in batch)) as progress,
        ):
            return engine.chat(batch, Tokenization(**tokenization_kwargs or {}), settings, progress=progress)

    def get_tokenizer(self) -> Tokenizer:
        with self._use() as engine:
            if self._tokenizer is None:
                self._tokenizer = Tokenizer(engine.tokenizer_folder(), self._chat_template)
            return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the checkpoint's generation_config.json."""
        with self._use() as engine:
            return engine.default_params()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forgets every cached prefix, but not what the pool has. Between batches no request runs."""
        with self._use() as engine:
            engine.reset_prefix_cache()
        return True

    @contextlib.contextmanager
    def _use(self) -> Iterator[Engine]:
        with self._turn:
            if not self._close.alive:
                raise Error("the LLM is closed")
            yield self._engine
