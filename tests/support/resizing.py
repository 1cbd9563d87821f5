"""Every mode of resizing in one model, beside its source.

A model takes `x`, whose last axis is resized, and `like`, whose last axis gives the new size.
"""

import itertools

import numpy as np
import onnx.parser
import onnxruntime
import torch
from torch.nn import functional as F

from tvm_cutlass_byoc.frontend import from_onnx, from_torch

SHAPES = {"x": [1, 1, 1, (2, 64)], "like": [(2, 128)]}
EVERY_PAIR = list(itertools.product(range(2, 65), range(2, 129)))
COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
ONNX_MODES = [
    f'coordinate_transformation_mode = "{coordinates}", {mode}'
    for coordinates in COORDINATES
    for mode in (
        *(f'nearest_mode = "{rounding}"' for rounding in _ROUNDINGS),
        'mode = "linear"',
        'mode = "cubic"',
        'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
    )
]
TORCH_MODES = [
    *({"mode": mode, "rank": rank} for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)),
    *(
        {"mode": mode, "rank": rank, "align_corners": aligns}
        for mode, rank in (("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2))
        for aligns in (False, True)
    ),
    *({"mode": mode, "rank": 2, "antialias": True} for mode in ("bilinear", "bicubic")),
]
_VALUES = np.random.default_rng(0).permutation(64).astype("float32")


def inputs_for(size, count):
    return {"x": _VALUES[:size].reshape(1, 1, 1, size), "like": np.zeros(count, "float32")}


def onnx_file(path, body, inputs, outputs=("y",), weights=None):
    """Saves a graph, and returns what runs it in onnxruntime."""
    header = f'<ir_version: 9, opset_import: ["": 19]> g ({inputs}) => ({", ".join(outputs)})'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    for name, array in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda **arrays: session.run(None, arrays)


def onnx_model(folder, shapes=SHAPES, scales=(), modes=ONNX_MODES, dtype=None):
    """The imported module and its weights, and the source. With `scales`, `like` is unused."""
    body = (
        "ones = Constant<value_ints = [1, 1, 1]>() n = Shape(like) to = Concat<axis = 0>(ones, n)"
    )
    for number, scale in enumerate(scales):
        body += f" by{number} = Constant<value_floats = [1.0, 1.0, 1.0, {scale}]>()"
    targets = [f"by{number}" for number in range(len(scales))] or [", to"]
    calls = [f"Resize<{mode}>(x, , {target})" for mode in modes for target in targets]
    body += "".join(f" y{number} = {call}" for number, call in enumerate(calls))
    outputs = [f"y{number}" for number in range(len(calls))]
    source = onnx_file(folder / "m.onnx", body, "float[1, 1, 1, n] x, float[m] like", outputs)
    return from_onnx(folder / "m.onnx", shapes, dtype), source


class Resizes(torch.nn.Module):
    def __init__(self, scales, modes):
        super().__init__()
        self.scales, self.modes = scales, modes

    def forward(self, x, like):
        def resize(rank, scale, **options):
            image, ones = x.reshape(*[1] * (rank + 1), -1), [1] * (rank - 1)
            if scale:
                return F.interpolate(image, scale_factor=[*ones, scale], **options)
            return F.interpolate(image, [*ones, like.shape[0]], **options)

        return [resize(scale=scale, **mode) for mode in self.modes for scale in self.scales or [0]]


def torch_model(shapes=SHAPES, scales=(), modes=TORCH_MODES, dtype=None):
    module = Resizes(scales, modes)

    def tensors(arrays):
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    imported = from_torch(module, tensors(inputs_for(14, 18)), shapes, dtype)
    return imported, lambda **arrays: [y.numpy() for y in module(**tensors(arrays))]


def differences(run, source, pairs, tolerance=1e-3):
    """Each pair of sizes and output that differs. The elements are whole numbers, all different."""
    found = []
    for pair in pairs:
        inputs = inputs_for(*pair)
        for number, (ours, theirs) in enumerate(zip(run(**inputs), source(**inputs), strict=True)):
            if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= tolerance:
                found.append((*pair, number))
    return found
