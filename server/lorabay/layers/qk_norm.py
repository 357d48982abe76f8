"""QK norm: normalises queries and keys in place, between their projection and attention."""

from dataclasses import dataclass

from lorabay.ops import AttentionConfig, Norm, Ops, T


@dataclass(frozen=True)
class QKNorm:
    """Normalises each head by itself. `SplitNorm` normalises all heads together."""

    q_norm: Norm
    k_norm: Norm

    def __call__(self, ops: Ops[T], qkv: T, heads: AttentionConfig) -> None:
        q_size = heads.num_heads * heads.head_dim
        kv_size = heads.num_kv_heads * heads.head_dim
        ops.norm_groups(qkv, 0, q_size, self.q_norm)
        ops.norm_groups(qkv, q_size, q_size + kv_size, self.k_norm)
