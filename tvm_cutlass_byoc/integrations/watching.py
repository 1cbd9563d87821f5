"""Tells whether tensors still hold the values that a build copied.

A tensor's version counter misses a write through `.data`, and one in inference mode. Its storage
does not. A copy-on-write storage turns into a plain one when anything asks for a pointer to write
through, and with no other owner it keeps its memory. That makes a dirty bit. Some readers ask for
such a pointer too, so a digest then decides.
"""

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import suppress

import torch

_is_clean, _address = torch._C._is_cow_tensor, torch._C._data_address
_rounds = itertools.count()
_last_round = next(_rounds)  # Of cleaning. Two watches may share a tensor, and so its one bit.


class WeightWatch:
    _round: int
    _addresses: list[int]

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.numel()]
        self._digest = self._clean_and_digest()

    def has_changed(self) -> bool:
        if (
            self._round == _last_round
            and all(map(_is_clean, self._tensors))
            and list(map(_address, self._tensors)) == self._addresses
        ):
            return False
        if self._clean_and_digest() == self._digest:
            return False
        self._round = -1
        return True

    def _clean_and_digest(self) -> bytes:
        global _last_round
        digest = hashlib.sha256()
        for tensor in self._tensors:
            # NumPy asks for a pointer to write through, so it gets a copy.
            copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            digest.update(f"{copy.dtype}{copy.shape}".encode())
            digest.update(copy.view(-1).view(torch.uint8).numpy())
            # Memory that PyTorch does not own, such as a mapped file's, always stays dirty.
            with suppress(RuntimeError):
                if not _is_clean(tensor):
                    torch._lazy_clone(tensor.detach())
                    _last_round = next(_rounds)
        self._round, self._addresses = _last_round, list(map(_address, self._tensors))
        return digest.digest()
