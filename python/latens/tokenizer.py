"""A checkpoint's tokenizer and chat template, with the methods of transformers that scripts use most.
Its other methods and options, such as padding, are left to transformers itself."""

import contextlib
import ctypes
import importlib.util
import json
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref
from typing import Any

from latens import _structs
from latens._native import c_string, call, create, int32_array, library, refuse
from latens.inputs import Message

_ADD_SPECIAL_TOKENS, _SKIP_SPECIAL_TOKENS = 1, 2
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token")
_SETTINGS = (
    "pad_token",
    "pad_token_id",
    "padding_side",
    "truncation_side",
    "model_max_length",
    "chat_template",
)
_ENCODING_OPTIONS = ("padding", "truncation", "max_length", "return_tensors")
# A byte-level vocabulary spells the bytes up to the space from U+0100 on, so a space is "Ġ".
_BLANKS = {0x100 + byte: byte for byte in range(ord(" ") + 1)}


class Encoding(dict[str, Any]):
    """What calling a tokenizer gives."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


def _encoding(rows: list[list[int]], single: bool) -> Encoding:
    masks = [[1] * len(row) for row in rows]
    return Encoding(input_ids=rows[0] if single else rows, attention_mask=masks[0] if single else masks)


class Tokenizer:
    """Threads may share one. `chat_template` is Jinja that replaces the folder's."""

    def __init__(self, folder: str | os.PathLike[str], chat_template: str | None = None) -> None:
        self.name_or_path = os.fspath(folder)
        self._chat_template = chat_template
        self._chats: dict[str | None, ctypes.c_void_p] = {}
        self._held = contextlib.ExitStack()
        weakref.finalize(self, self._held.close)
        self._handle = create(library.latens_tokenizer_load, c_string("folder", self.name_or_path))
        self._held.callback(library.latens_tokenizer_destroy, self._handle)
        self.vocab_size = int(library.latens_tokenizer_size(self._handle))
        self._loaded_by_transformers: Any = None
        for name in _NAMED_TOKENS:
            text = library.latens_tokenizer_named_token(self._handle, name.encode())
            setattr(self, name, text.decode() if text else None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a worker process gets, loads the folder again."""
        return Tokenizer, (self.name_or_path, self._chat_template), self._settings()

    def __getattr__(self, name: str) -> Any:
        if name.removesuffix("_id") in _NAMED_TOKENS:
            text = vars(self)[name.removesuffix("_id")]
            return None if text is None else self.convert_tokens_to_ids(text)
        if name.startswith("_") or not importlib.util.find_spec("transformers"):
            raise AttributeError(f"'{name}' is not an attribute of the tokenizer, or needs transformers")
        return getattr(self._transformers(name), name)

    def _settings(self) -> dict[str, Any]:
        """What scripts assign to a tokenizer."""
        return {name: value for name in _SETTINGS if (value := vars(self).get(name)) is not None}

    def _transformers(self, *wanted: str) -> Any:
        """The same tokenizer from transformers, for the attribute or the options that are `wanted`."""
        if self._loaded_by_transformers is None:
            if not importlib.util.find_spec("transformers"):
                raise refuse(wanted[0], "needs transformers; install it")
            self._loaded_by_transformers = importlib.import_module(
                "transformers"
            ).AutoTokenizer.from_pretrained(self.name_or_path, trust_remote_code=False)
        for name, value in self._settings().items():
            setattr(self._loaded_by_transformers, name, value)
        return self._loaded_by_transformers

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True, **options: Any) -> Any:
        if options:
            return self._transformers(*options)(text, add_special_tokens=add_special_tokens, **options)
        texts = [text] if isinstance(text, str) else text
        return _encoding([self.encode(each, add_special_tokens) for each in texts], isinstance(text, str))

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        if options:
            return self._transformers(*options).encode(text, add_special_tokens=add_special_tokens, **options)
        data, tokens, count = text.encode(), ctypes.POINTER(ctypes.c_int32)(), ctypes.c_size_t()
        flags = _ADD_SPECIAL_TOKENS if add_special_tokens else 0
        call(
            library.latens_tokenizer_encode,
            self._handle,
            data,
            ctypes.c_size_t(len(data)),
            flags,
            byref(tokens),
            byref(count),
        )
        ids = list(tokens[: count.value])
        library.latens_free(tokens)
        return ids

    def decode(
        self, token_ids: int | Iterable[int], skip_special_tokens: bool = False, **options: Any
    ) -> str:
        if options:
            return str(
                self._transformers(*options).decode(
                    token_ids, skip_special_tokens=skip_special_tokens, **options
                )
            )
        ids = int32_array("token_ids", token_ids if isinstance(token_ids, Iterable) else [token_ids])
        text, length = ctypes.c_void_p(), ctypes.c_size_t()
        flags = _SKIP_SPECIAL_TOKENS if skip_special_tokens else 0
        call(
            library.latens_tokenizer_decode,
            self._handle,
            ids,
            ctypes.c_size_t(len(ids)),
            flags,
            byref(text),
            byref(length),
        )
        decoded = ctypes.string_at(text, length.value).decode()
        library.latens_free(text)
        return decoded

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False, **options: Any
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens, **options) for each in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of the one token that each text encodes to, such as a special token's, or None."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        spellings = (self.encode(text, False) for text in (tokens.translate(_BLANKS), tokens))
        return next((ids[0] for ids in spellings if len(ids) == 1), None)

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """The token ids or the text of one conversation, or a list of them for several."""
        single = not conversation or isinstance(conversation[0], Mapping)
        settings = dict(
            add_generation_prompt=add_generation_prompt, continue_final_message=continue_final_message
        )
        options = {name: value for name in _ENCODING_OPTIONS if (value := variables.pop(name, None))}
        template = vars(self).get("chat_template") if chat_template is None else chat_template
        with contextlib.ExitStack() as held:
            prompts = [
                self._render(held, template, (each, tools, variables), settings)
                for each in ([conversation] if single else conversation)
            ]
            texts = [text_of(prompt) for prompt in prompts]
            encoding = _encoding([prompt.tokens[: prompt.token_count] for prompt in prompts], single)
        text = texts[0] if single else texts
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False, **options) if options else encoding
        return encoding if return_dict else encoding.input_ids

    def _chat(self, template: str | None) -> ctypes.c_void_p:
        template = self._chat_template if template is None else template
        if template not in self._chats:
            source = None if template is None else c_string("chat_template", template)
            chat = create(library.latens_chat_load, os.fsencode(self.name_or_path), self._handle, source)
            self._held.callback(library.latens_chat_destroy, chat)
            self._chats[template] = chat
        return self._chats[template]

    def _render(
        self,
        held: contextlib.ExitStack,
        template: str | None,
        parts: Iterable[object],
        settings: Mapping[str, bool],
    ) -> _structs.Prompt:
        """`parts` are the messages, the tools and the variables. The prompt lasts until `held` closes."""
        texts = [None if part is None else json.dumps(part).encode() for part in parts]
        conversation = _structs.Conversation(ctypes.sizeof(_structs.Conversation), *texts, **settings)
        handle = create(library.latens_chat_render, self._chat(template), byref(conversation))
        held.callback(library.latens_prompt_destroy, handle)
        return ctypes.cast(handle, ctypes.POINTER(_structs.Prompt)).contents


def text_of(prompt: _structs.Prompt) -> str:
    return ctypes.string_at(prompt.text, prompt.text_length).decode()
