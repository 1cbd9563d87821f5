"""Realistic inputs for a transformers model, and its own outputs for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...runtime.text import embedding
from ...runtime.text.tokens import Tokenizer
from ..sample import Arrays, Sample
from ..torch import sampling
from ..torch.calls import ModuleCall, named_outputs
from ..tracing.dimensions import is_static
from .tokenizing import tokenizer_of

# Trained models keep their largest values at the first token and at punctuation.
TEXTS = (
    "On 20 July 1969, two men walked on the Moon. “Why go?” some asked; others cheered!",
    "Is it, though?",
)
_USUAL_SIZES = {"seq": 24, "decoder_seq": 8, "choices": 2, "height": 224, "width": 224}
_SECOND_OF_SOUND = 16000


def sample_of(call: ModuleCall, hub: Mapping[str, Any] | None, is_converted: bool) -> Sample | None:
    """The source runs on a row or two. The inputs repeat those up to the build's smallest batch.

    `hub` says how to fetch the model's tokenizer. With None, only one on this machine is used.
    """
    module = call.module
    takes_text = "input_ids" in call.inputs
    rows = _tokens(module, hub) if takes_text else None
    usual = _USUAL_SIZES | dict.fromkeys(("batch", "images"), len(TEXTS) if takes_text else 1)
    if rows:
        usual["seq"] = max(map(len, rows))
    elif "input_values" in call.inputs:
        usual["seq"] = _SECOND_OF_SOUND
    inputs, whole = {}, {}
    for name, tensor in call.inputs.items():
        batch, *rest = (_within(dim, usual) for dim in tensor.shape)
        shape = min(batch, usual["batch"]), *rest
        inputs[name] = _values(name, tensor.dtype, shape, module, rows)
        whole[name] = np.resize(inputs[name], (batch, *rest))
    is_uncut = rows and inputs["input_ids"].shape[-1] >= usual["seq"]
    texts = TEXTS[: len(inputs["input_ids"])] if is_uncut else ()
    found = sample_on(module, inputs, texts)
    return found and Sample(found.engine, whole, found.outputs, is_converted)


def sample_on(module: torch.nn.Module, inputs: Arrays, texts: Sequence[str] = ()) -> Sample | None:
    """`texts` are those of the first rows, which sentence-transformers then embeds on its own."""
    engine = sampling.ENGINE
    widened = (x.astype("float32" if "float" in x.dtype.name else x.dtype) for x in inputs.values())
    tensors = dict(zip(inputs, map(torch.from_numpy, widened), strict=True))
    outputs = sampling.outputs_of(
        module, lambda wide: named_outputs(wide(**tensors, return_dict=True))
    )
    if outputs is None:
        return None
    if texts and embedding.OUTPUT in outputs and hasattr(module, embedding.HEAD):
        engine = "sentence-transformers in float32"
        outputs[embedding.OUTPUT] = getattr(module, embedding.HEAD).encode_by_source(texts)
    return Sample(engine, inputs, list(outputs.values()), is_converted=True)


def _within(dim: Any, usual: dict[str, int]) -> int:
    return int(dim if is_static(dim) else np.clip(usual[dim.name], *dim.bounds))


def _text_config(module: torch.nn.Module) -> Any:
    return getattr(module.config, "text_config", None) or module.config


def _tokens(module: Any, hub: Mapping[str, Any] | None) -> list[list[int]] | None:
    """The token ids of TEXTS. None with no tokenizer, or with one that is not this model's."""
    if head := getattr(module, embedding.HEAD, None):
        tokenizer = Tokenizer(head.definition, head.config.tokenizer)
        alone = (tokenizer([text]) for text in TEXTS)
        rows = [x.padded(int(x.lengths[0]))["input_ids"][0].tolist() for x in alone]
    else:
        options = {"local_files_only": True} if hub is None else hub
        tokenizer = module.name_or_path and tokenizer_of(module.name_or_path, **options)
        rows = tokenizer(list(TEXTS))["input_ids"] if tokenizer else []
    return rows if rows and all(rows) and max(map(max, rows)) < _vocabulary(module) else None


def _vocabulary(module: torch.nn.Module) -> int:
    return getattr(_text_config(module), "vocab_size", None) or 2


def _values(
    name: str, dtype: str, shape: tuple[int, ...], module: Any, rows: list[list[int]] | None
) -> np.ndarray:
    random = np.random.default_rng(0)
    if "float" in dtype:
        return random.standard_normal(shape, "float32")
    if name == "token_type_ids":
        return np.zeros(shape, dtype)
    config, length = _text_config(module), shape[-1]
    if rows is None or name == "decoder_input_ids":
        rows = [
            _framed(random.integers(_vocabulary(module), size=size).tolist(), config)
            for size in (length, max(length * 2 // 3, 1))
        ]
    filler = 0 if name == "attention_mask" else _special_id(config, "pad") or 0
    values = np.full((shape[0], length), filler, dtype)
    for target, row in zip(values, rows, strict=False):
        row = row if len(row) <= length else [*row[: length - 1], row[-1]]
        target[: len(row)] = 1 if name == "attention_mask" else row
    return np.broadcast_to(np.expand_dims(values, tuple(range(1, len(shape) - 1))), shape).copy()


def _framed(ids: list[int], config: Any) -> list[int]:
    """Random tokens, between the marks that begin and end a text. Some heads pool at the last."""
    first, last = _special_id(config, "bos"), _special_id(config, "eos")
    ids = [each if each != last else max(each - 1, 0) for each in ids]
    ids[0] = ids[0] if first is None else first
    ids[-1] = ids[-1] if last is None else last
    return ids


def _special_id(config: Any, kind: str) -> int | None:
    found = getattr(config, f"{kind}_token_id", None)
    return (
        found if isinstance(found, int) and 0 <= found < getattr(config, "vocab_size", 0) else None
    )
