"""The model of the second fixtures: a convolution and a batch norm, with values from a formula."""

import torch


def module(seed=0):
    layers = torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    model = torch.nn.Sequential(*layers).eval().requires_grad_(False)
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        eighths = _pattern(tensor.shape, number + 5 * seed)
        tensor.copy_(eighths + 1 if name.endswith("running_var") else eighths)
    return model


def request():
    return _pattern((2, 8, 6, 6), 1)


def _pattern(shape, number):
    count = torch.arange(torch.Size(shape).numel()).reshape(shape)
    return ((count**2 + 3 * number * count + number) % 101 % 7 - 3) / 8
