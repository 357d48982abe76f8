"""Connects the shards that split one model by tensor parallelism."""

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
    """This shard's rank among the shards, and the collective operations between them."""

    rank: int = 0
    size: int = 1
    _cpu_group: distributed.ProcessGroup | None = None

    @staticmethod
    def join(
        rank: int, size: int, rendezvous_file: Path, device: torch.device
    ) -> "TensorParallelGroup":
        """Waits for all the shards, which find each other through `rendezvous_file`."""
        if size == 1:
            return TensorParallelGroup()
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=distributed.FileStore(str(rendezvous_file), size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
        )
        cpu_group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
        assert isinstance(cpu_group, distributed.ProcessGroup)
        return TensorParallelGroup(rank, size, cpu_group)

    def divide(self, count: int, what: str) -> int:
        """Returns one shard's share of `count`, and refuses to start unless it divides evenly."""
        if count % self.size:
            raise StartupError(
                f"--num-shard {self.size} does not divide the model's {count} {what}"
            )
        return count // self.size

    def all_reduce(self, x: Tensor) -> None:
        distributed.all_reduce(x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """Concatenates the shards' columns into `out`, in the order of their ranks."""
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        torch.cat(parts, dim=1, out=out)

    def broadcast_from_first(self, x: Tensor) -> None:
        if self.size > 1:
            distributed.broadcast(x, 0)

    def exchange(self, tag: int, payload: bytes) -> list[bytes]:
        """Sends a payload to every shard, and returns all payloads for this tag by rank.

        Unlike the collectives, any thread may call it at any time."""
        options: dict[str, Any] = {"group": self._cpu_group, "tag": tag % 2**31}
        peers = [rank for rank in range(self.size) if rank != self.rank]
        data = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        parts = (torch.tensor([len(data)]), data)
        sends = [distributed.isend(part, peer, **options) for peer in peers for part in parts]
        payloads = [payload] * self.size
        for peer in peers:
            length = torch.tensor([0])
            distributed.recv(length, peer, **options)
            received = torch.empty(int(length), dtype=torch.uint8)
            distributed.recv(received, peer, **options)
            payloads[peer] = received.numpy().tobytes()
        for work in filter(None, sends):
            work.wait()
        return payloads


SINGLE_SHARD = TensorParallelGroup()
