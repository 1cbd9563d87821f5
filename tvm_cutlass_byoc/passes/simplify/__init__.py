"""Graph to graph: one spelling for each thing that a kernel computes."""

from .order import PASSES, rewrite
