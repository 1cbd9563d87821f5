"""What to compute: the language that the stages share. Nothing here imports TVM."""

from .attention import Attention
from .base import Buffer, Declined, Signature, Symbol, Workload
from .gemm import Gemm, Moments
from .norm import Norm
from .projected import ProjectedAttention
from .sizes import Size
from .trees import ELEMENTWISE, Source, Step, Tree
from .views import View

__all__ = [
    "ELEMENTWISE",
    "Attention",
    "Buffer",
    "Declined",
    "Gemm",
    "Moments",
    "Norm",
    "ProjectedAttention",
    "Signature",
    "Size",
    "Source",
    "Step",
    "Symbol",
    "Tree",
    "View",
    "Workload",
]
