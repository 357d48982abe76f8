"""The shards that split one model, and what passes between them."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from lorabay.utils.errors import StartupError

# One shard may load for much longer than another. The launcher ends all if one dies.
_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class TensorParallelGroup:
    rank: int = 0
    size: int = 1
    _messages: distributed.ProcessGroup | None = None

    @staticmethod
    def join(rank: int, size: int, meeting: Path, device: torch.device) -> "TensorParallelGroup":
        """Waits for all the shards. They find each other through the file `meeting`."""
        if size == 1:
            return TensorParallelGroup()
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=distributed.FileStore(str(meeting), size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
        )
        messages = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
        assert isinstance(messages, distributed.ProcessGroup)
        return TensorParallelGroup(rank, size, messages)

    def divide(self, count: int, what: str) -> int:
        if count % self.size:
            raise StartupError(
                f"--num-shard {self.size} does not divide the model's {count} {what}"
            )
        return count // self.size

    def all_reduce(self, x: Tensor) -> None:
        distributed.all_reduce(x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """Side by side, in the order of the ranks."""
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        torch.cat(parts, dim=1, out=out)

    def broadcast_from_first(self, x: Tensor) -> None:
        if self.size > 1:
            distributed.broadcast(x, 0)

    def exchange(self, tag: int, payload: bytes) -> list[bytes]:
        """Every shard's payload for a tag. Unlike the above, any thread may call it at any time."""
        route: dict[str, Any] = {"group": self._messages, "tag": tag % 2**31}
        peers = [rank for rank in range(self.size) if rank != self.rank]
        own = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        parts = (torch.tensor([len(own)]), own)
        sending = [distributed.isend(part, peer, **route) for peer in peers for part in parts]
        payloads = [payload] * self.size
        for peer in peers:
            distributed.recv(length := torch.tensor([0]), peer, **route)
            distributed.recv(theirs := torch.empty(int(length), dtype=torch.uint8), peer, **route)
            payloads[peer] = theirs.numpy().tobytes()
        for work in filter(None, sending):
            work.wait()
        return payloads


SINGLE_SHARD = TensorParallelGroup()
