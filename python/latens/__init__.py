"""Latens: offline generation, a prefix cache, and attention for PyTorch.

`latens.attention` and `latens.flash_mla` need PyTorch, and are imported when first used.
"""

import importlib
from types import ModuleType

from latens._native import ArgumentError, Error, OutOfPagesError, version
from latens.cache import Lease, PrefixCache
from latens.inputs import TextPrompt, TokensPrompt
from latens.llm import LLM
from latens.logprobs import Logprob
from latens.outputs import CompletionOutput, RequestOutput
from latens.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = version()
__all__ = [
    "LLM",
    "ArgumentError",
    "CompletionOutput",
    "Error",
    "Lease",
    "Logprob",
    "OutOfPagesError",
    "PrefixCache",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("attention", "flash_mla"):
        return importlib.import_module(f"latens.{name}")
    raise AttributeError(f"module 'latens' has no attribute '{name}'")
