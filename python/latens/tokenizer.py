"""A checkpoint's tokenizer and chat template, with the methods of transformers that scripts use most."""

import contextlib
import ctypes
import json
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref
from typing import Any

from latens import _structs
from latens._native import c_string, call, create, int32_array, library
from latens.inputs import Message

_ADD_SPECIAL_TOKENS, _SKIP_SPECIAL_TOKENS = 1, 2


class Encoding(dict[str, Any]):
    """What calling a tokenizer gives."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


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
        self.bos_token, self.bos_token_id = self._named(b"bos_token")
        self.eos_token, self.eos_token_id = self._named(b"eos_token")
        self.pad_token, self.pad_token_id = self._named(b"pad_token")

    def _named(self, name: bytes) -> tuple[str | None, int | None]:
        text = library.latens_tokenizer_named_token(self._handle, name)
        return (text.decode(), self.convert_tokens_to_ids(text.decode())) if text else (None, None)

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            return Encoding(input_ids=self.encode(text, add_special_tokens))
        return Encoding(input_ids=[self.encode(each, add_special_tokens) for each in text])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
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

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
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
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens) for each in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of the one token that each text encodes to, such as a special token's, or None."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        ids = self.encode(tokens, add_special_tokens=False)
        return ids[0] if len(ids) == 1 else None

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
        with contextlib.ExitStack() as held:
            prompts = [
                self._render(held, chat_template, (each, tools, variables), settings)
                for each in ([conversation] if single else conversation)
            ]
            results = [
                prompt.tokens[: prompt.token_count] if tokenize else text_of(prompt) for prompt in prompts
            ]
        result = results[0] if single else results
        return Encoding(input_ids=result) if tokenize and return_dict else result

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
