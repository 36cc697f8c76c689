"""How to generate, with the names of vLLM's module."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form of a reply. Give one of these."""

    json: str | Mapping[str, Any] | None = None  # a JSON Schema, or its text
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None


@dataclass(kw_only=True)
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
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    seed: int | None = None  # -1 is none too
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives come with each token's
    prompt_logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None  # these stand in place of the alternatives
    detokenize: bool = True  # False leaves `text` empty
    spaces_between_special_tokens: bool = True  # without effect: byte-level tokenizers add none
    cache_salt: str = ""
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # in chat

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)
