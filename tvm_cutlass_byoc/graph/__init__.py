"""The graph that every stage works on, and the way between it and Relax."""

from ..workloads.dtypes import BYTES, HALVES
from .function import Function, is_offloaded, map_functions, map_regions
from .graph import OUTPUT, Graph, Rule, Users, post_order, rule
from .node import FLOATS, Node
from .sizes import Extent, Extents
from .walks import reachable
