"""The forms of a prompt, with the names of vLLM's module."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class _Salted(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: Sequence[int]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
Message = Mapping[str, Any]
