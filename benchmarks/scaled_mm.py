"""The peer of a build in fp8: the same model, with its dense layers on `torch._scaled_mm`."""

import copy

import torch

E4M3, LARGEST = torch.float8_e4m3fn, 448


class Float8Linear(torch.nn.Module):
    """At its fastest: one static scale for each operand, and sums that stay in the tensor cores."""

    def __init__(self, layer):
        super().__init__()
        scale = layer.weight.abs().max() / LARGEST
        # As bytes, since converting the model to 16 bits would convert any float.
        self.register_buffer("weight", (layer.weight / scale).to(E4M3).view(torch.uint8))
        self.bias, self.scale = layer.bias, float(scale)

    def forward(self, x):
        rows = x.flatten(0, -2).clamp(-LARGEST, LARGEST).to(E4M3)
        scales = (torch.full((), each, device=x.device) for each in (1.0, self.scale))
        weight = self.weight.view(E4M3).T
        y = torch._scaled_mm(rows, weight, *scales, self.bias, None, x.dtype, use_fast_accum=True)
        return y.unflatten(0, x.shape[:-1])


def with_scaled_mm(model):
    model = copy.deepcopy(model)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and not path.startswith("pooler"):
            model.set_submodule(path, Float8Linear(layer))
    return model
