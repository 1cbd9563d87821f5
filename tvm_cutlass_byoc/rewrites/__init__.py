"""Graph to graph: one spelling for each thing that a kernel computes."""

from .bounds import within_bounds
from .passes import PASSES, rewrite
from .widening import widen
