"""Finds a matrix's best approximation at a low rank, for merges and for PiSSA.

A randomised SVD is not exact enough, because the singular values of base weights and of pruned
deltas decay slowly. Lanczos iteration runs until it has converged, whatever the spectrum."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import Tensor

# Up to this many rows, or this many for each wanted vector, a full decomposition is as quick.
_MAX_DENSE_ROWS = 256
_MIN_ROWS_PER_VECTOR = 8
_TOLERANCE = 1e-7  # of a residual, relative to its eigenvalue
_MAX_RESTARTS = 50


def leading_vectors(matrix: Tensor, count: int) -> Tensor:
    """Returns the first singular vectors of a finite matrix's shorter side, as columns.

    The same matrix always gives the same bits, as shards must agree on an adapter's digest."""
    wide = matrix.T if _is_tall(matrix) else matrix
    vectors = None
    if len(wide) > max(_MAX_DENSE_ROWS, _MIN_ROWS_PER_VECTOR * count):
        vectors = _partial_eigenvectors(wide @ wide.T, count)
    if vectors is None:
        precise = wide.double()
        vectors = torch.linalg.eigh(precise @ precise.T).eigenvectors
    return vectors[:, -count:].flip(1).float().contiguous()


def project(matrix: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Returns B and A of the matrix's projection onto some of its `leading_vectors`."""
    vectors = vectors.contiguous()
    return (matrix @ vectors, vectors.T) if _is_tall(matrix) else (vectors, vectors.T @ matrix)


def _is_tall(matrix: Tensor) -> bool:
    return len(matrix) > matrix.shape[1]


def _partial_eigenvectors(gram: Tensor, count: int) -> Tensor | None:
    """Returns the last eigenvectors in ascending order, or None if they cannot be found so."""
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    _use_one_blas_thread()
    largest = float(gram.diagonal().max())
    if not 1e-25 < largest < 1e25:  # squares have left the range of float32, or soon would
        return None
    gram = gram / largest  # ARPACK's test of convergence is not relative for tiny eigenvalues

    def multiply(vector: NDArray[Any]) -> NDArray[Any]:
        return (gram @ torch.tensor(vector, dtype=gram.dtype)).double().numpy()

    operator = LinearOperator(tuple(gram.shape), matvec=multiply, dtype=np.float64)
    with suppress(ArpackError):
        values, vectors = eigsh(
            operator, count, which="LA", tol=_TOLERANCE, maxiter=_MAX_RESTARTS, rng=0
        )
        return torch.from_numpy(vectors[:, values.argsort()])
    return None


@cache
def _use_one_blas_thread() -> None:
    """Keeps SciPy's own BLAS from spinning on the cores that run steps. SciPy must be imported."""
    ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1)
