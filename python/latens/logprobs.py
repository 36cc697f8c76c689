"""Log-probabilities, with the names of vLLM's module."""


class Logprob(float):
    """A token's log-probability: a float, with the attributes of vLLM's class."""

    rank: int | None = (
        None  # 1 for the likeliest; None for a token below the alternatives that were asked for
    )
    decoded_token: str | None = None

    @property
    def logprob(self) -> float:
        return float(self)

    def __repr__(self) -> str:
        return f"Logprob(logprob={self.logprob}, rank={self.rank}, decoded_token={self.decoded_token!r})"

    def __str__(self) -> str:
        return str(self.logprob)
