"""What generating gives, with the names of vLLM's module."""

from dataclasses import dataclass, field

from latens.logprobs import Logprob


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None  # each starts with the token chosen
    cumulative_logprob: float | None = None  # their sum
    finish_reason: str = ""  # "stop" or "length"
    stop_reason: str | int | None = None  # the one of `stop` or `stop_token_ids` that ended it
    reasoning: str = ""  # of a structured chat reply, whose `text` is then only the JSON

    def finished(self) -> bool:
        return bool(self.finish_reason)


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # the first token has none
    num_cached_tokens: int = 0
    request_id: str = field(default="", compare=False)
    finished: bool = True
