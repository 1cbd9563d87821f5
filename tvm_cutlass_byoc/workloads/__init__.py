"""What to compute: the language that the stages share. Nothing here imports TVM."""

from .attention import Attention
from .base import Buffer, Signature, Symbol, Workload
from .block_scaled import BlockScaledGemm
from .concatenation import Concatenation
from .convolution import Convolution, Depthwise, Sliding
from .fused import Fused
from .gemm import Gemm, Moments
from .grouped import GroupedGemm
from .mask import Lookup, Mask, Window
from .packing import TokenPacking
from .projected import ProjectedAttention
from .quantized import QuantizedGemm
from .reduction import Norm, Reduction
from .rotary import Rotary, RotaryProjection, Rotation
from .routing import Router, Routing, TopK
from .sizes import Size
from .trees import Index, Source, Step, Tree
from .views import Declined, View
