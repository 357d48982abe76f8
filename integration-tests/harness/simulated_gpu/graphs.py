"""Stands in for a CUDA graph, which replays ops and kernels on the tensors of its capture."""

from dataclasses import dataclass, field


@dataclass
class Graph:
    """Like a real graph, it runs none of the Python code that it was captured from."""

    nodes: list = field(default_factory=list)

    def replay(self):
        for node in self.nodes:
            node()
