"""Which attributes of an ONNX node may go unread. Any other that no converter reads is refused."""

import functools
from collections.abc import Mapping
from typing import Any

import onnx

from ..settings import Settings

# Attributes that cannot change the results that we give, whatever their values are.
_INERT = {
    # These attributes serve training.
    "BatchNormalization": ("momentum",),
    "Dropout": ("ratio", "seed"),
    # These attributes shape a result that is refused, or belong to a type or a mode that is.
    "MaxPool": ("storage_order",),
    **dict.fromkeys(("Cast", "CastLike"), ("round_mode",)),
    "com.microsoft.Attention": ("rotary_embedding_dim",),
    # These attributes allow less precision inside an op, where we compute in at least fp32.
    "Attention": ("softmax_precision", "qk_matmul_output_mode"),
    **dict.fromkeys(
        ("GroupNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "Range"),
        ("stash_type",),
    ),
    "com.microsoft.MatMulNBits": ("accuracy_level",),
    # This one only says whether the node has a mask.
    "com.microsoft.EmbedLayerNormalization": ("mask_index_type",),
}
# The onnx package has no schemas for onnxruntime's own ops. These flags of theirs default to off.
_CONTRIB_DEFAULTS = dict.fromkeys(
    (
        "weight_prepacked",
        "past_present_share_buffer",
        "do_rotary",
        "is_packed_batching",
        "channels_last",
    ),
    0,
)


def read_attributes(op: str, opset: int, values: Mapping[str, Any]) -> Settings:
    attrs = Settings(values, _defaults(op, opset))
    # ONNX leaves names that start with two underscores to a tool's own notes.
    attrs.ignore(*_INERT.get(op, ()), *(name for name in values if name.startswith("__")))
    return attrs


@functools.lru_cache(maxsize=1024)
def _defaults(op: str, opset: int) -> Mapping[str, Any]:
    if not onnx.defs.has(op, opset):
        return _CONTRIB_DEFAULTS
    return {
        name: onnx.helper.get_attribute_value(attribute.default_value)
        for name, attribute in onnx.defs.get_schema(op, opset).attributes.items()
        if attribute.default_value.name
    }
