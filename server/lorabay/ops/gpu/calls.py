"""Which ops a forward pass calls, and with which weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Of each op that has weights or a cache, how many of its first arguments are activations.
_ACTIVATIONS = {
    "embed": 0,
    "add_norm": 2,
    "linear": 1,
    "attention": 1,
    "gated_delta_rule": 2,
    "experts": 2,
}


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # without the activations


class Noting:
    """Ops that tell of their calls. Without `ops` they do no more, as activations are opaque."""

    def __init__(self, note: Callable[[Call], None], ops: object = None) -> None:
        self._note, self._ops = note, ops

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def op(*arguments: Any, **named: Any) -> Any:
            if name in _ACTIVATIONS:
                self._note(Call(name, arguments[_ACTIVATIONS[name] :]))
            elif name == "gated_linear":  # its weights are checked and skipped as a linear layer's
                self._note(Call("linear", (*arguments[1:4], None)))
            return getattr(self._ops, name)(*arguments, **named) if self._ops else object()

        return op
