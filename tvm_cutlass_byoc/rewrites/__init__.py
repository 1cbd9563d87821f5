"""Relax to Relax: one spelling for each thing that a kernel computes. See docs/rewrites.md."""

from tvm_cutlass_byoc.rewrites.passes import rewrite
from tvm_cutlass_byoc.rewrites.widening import widen

__all__ = ["rewrite", "widen"]
