"""What to compute: the language that the stages share. Nothing here imports TVM."""

from .attention import Attention
from .base import Buffer, Signature, Symbol, Workload
from .convolution import Convolution, Depthwise, Sliding
from .fused import Fused
from .gemm import Gemm, Moments
from .mask import Lookup, Mask, Window
from .norm import Norm
from .projected import ProjectedAttention
from .quantized import QuantizedGemm
from .rotary import Rotary, RotaryProjection, Rotation
from .sizes import Size
from .trees import Source, Step, Tree
from .views import Declined, View
