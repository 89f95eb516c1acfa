"""Tensor and data parallelism, with communication behind computation."""

from aiocoll.parallel._buckets import GradientBuckets
from aiocoll.parallel._cross_entropy import ParallelCrossEntropy
from aiocoll.parallel._embedding import VocabParallelEmbedding
from aiocoll.parallel._linear import ColumnParallelLinear, RowParallelLinear
from aiocoll.parallel._mesh import Mesh, mesh

__all__ = [
    "ColumnParallelLinear",
    "GradientBuckets",
    "Mesh",
    "ParallelCrossEntropy",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "mesh",
]
