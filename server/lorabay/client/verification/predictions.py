"""Defines the records that the stages of a verification pass on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prediction:
    """What one model says about the next token."""

    token_id: int
    """Its greedy choice."""
    logprobs: dict[int, float]
    """By token id, for some tokens. It is empty if a server returns no logprobs."""


@dataclass(frozen=True)
class Continuation:
    """A prompt and the server's output, with the server's predictions of each output token.

    A prediction is None if its token could not be identified, or if it was not asked for."""

    token_ids: list[int]
    served: list[Prediction | None]
    served_base: list[Prediction | None]

    def context(self, index: int) -> list[int]:
        """Returns the tokens before the output token at `index`."""
        return self.token_ids[: len(self.token_ids) - len(self.served) + index]

    def named_tokens(self, index: int) -> set[int]:
        named: set[int] = set()
        for prediction in filter(None, (self.served[index], self.served_base[index])):
            named |= {prediction.token_id, *prediction.logprobs}
        return named


@dataclass(frozen=True)
class Position:
    """The four predictions of one token. The last two cover each token that the server named."""

    context: list[int]
    served: Prediction
    """The server's, under the adapter's name."""
    served_base: Prediction | None
    """The server's, under its base model's name."""
    peft: Prediction
    base: Prediction
    """That of transformers, without the adapter."""
