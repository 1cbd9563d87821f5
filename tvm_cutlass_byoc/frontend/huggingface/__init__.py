"""HuggingFace models, unmodified: loaded, given their usual inputs, and imported as any module."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import tvm

from ...graph.relax_ir import IGNORES_PADDING
from ...runtime.text import embedding, reranking
from .. import precision, sample
from ..carried import with_files
from ..torch import Imported, import_call
from ..torch.calls import choose_outputs
from . import token_types
from .headroom import Headroom
from .inputs import Extent, Sizes, describe_call, max_length, set_keywords, text_head
from .loading import load_model, require_weights
from .sampling import sample_of

__all__ = ["from_huggingface", "import_module", "load_model", "usual_batch"]

AUTO = "auto"
_USUAL_SEQ = 128
# A text model's default batch holds about this many tokens, within these many texts.
_TOKENS_A_BATCH, _FEWEST_TEXTS, _MOST_TEXTS = 1 << 17, 4, 256


def from_huggingface(
    model: str | os.PathLike[str] | torch.nn.Module,
    batch: Extent | None = None,
    seq: Extent | None = None,
    dtype: str | None = AUTO,
    *,
    outputs: Sequence[str] | None = None,
    image_size: int | tuple[Extent, Extent] | None = None,
    choices: Extent | None = None,
    decoder_seq: Extent | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    subfolder: str | None = None,
) -> Imported:
    """Import a model given by hub name, folder or module.

    `batch`, `seq`, `choices` and `decoder_seq` are each a size, or a `(low, high)` range for a
    dynamic dimension. `image_size` is a side, or a height and a width. `outputs` names those to
    keep. The default `dtype` is float16 where a sample shows that the model fits it, and else
    bfloat16. None keeps the model's own. The rest are as for `from_pretrained`.
    """
    dtype = dtype if dtype in (AUTO, None) else precision.check_dtype(dtype)
    # A checkpoint that is loaded in 16 bits has its computed buffers and scales rounded too.
    hub = {"revision": revision, "token": token, "subfolder": subfolder}
    module = load_model(model, dtype and "float32", outputs, **hub)
    others = {"image_size": image_size, "choices": choices, "decoder_seq": decoder_seq}
    given = {name: value for name, value in hub.items() if value is not None}
    is_named = isinstance(model, str | os.PathLike)
    return import_module(module, batch, seq, dtype, outputs, given if is_named else None, **others)


def import_module(
    module: torch.nn.Module,
    batch: Extent | None = None,
    seq: Extent | None = None,
    dtype: str | None = AUTO,
    outputs: Sequence[str] | None = None,
    hub: Mapping[str, Any] | None = None,
    **others: Any,
) -> Imported:
    """For a module from `load_model`. It is changed to return just what the import does."""
    if outputs is not None:
        outputs = choose_outputs(module, outputs)
        for optional in ("hidden_states", "attentions"):
            if any(re.fullmatch(rf"(\w+coder_)?{optional}(_\d+)?", name) for name in outputs):
                set_keywords(module, **{f"output_{optional}": True})
        if any("attentions" in name for name in outputs):
            module.set_attn_implementation("eager")
    head = text_head(module)
    task_output = head and head.config.output
    has_task = head is not None and task_output in (outputs or [task_output])
    is_seq_chosen = seq is not None
    if seq is None:
        seq = _usual_seq(module, head.config.longest_text if has_task else None)
    if batch is None:
        # A task's outputs, such as a score for each word, would not fit in memory at such sizes.
        is_alone = (outputs or [reranking.OUTPUT]) == [task_output]
        has_range = has_task and (is_alone or module.base_model is module)
        batch = (1, usual_batch(seq)) if has_range else 1
    call = describe_call(module, Sizes(batch, seq, **others))
    headroom = Headroom(module, kept_in_fp32(module, "float16")) if dtype == AUTO else None
    with headroom.watching() if headroom else contextlib.nullcontext():
        found = sample_of(call, hub, is_converted=dtype is not None)
    if headroom:
        headroom.lack = headroom.lack or (None if found else "it does not run on a sample")
        dtype = headroom.choose()
    mod, params = import_call(
        call,
        dtype,
        wide_weights=kept_in_fp32(module, dtype),
        always_tuple=True,
        # transformers looks at a size of 1 only to take a shortcut to the same result.
        trusts_size_one=type(module).__module__.startswith("transformers."),
    )
    require_weights(module, params)
    if token_types.are_read(module) and token_types.NAME not in call.inputs:
        mod["main"] = mod["main"].with_attr("refuses_token_types", True)
    if has_task:
        mod = with_files(mod, head.files(cuts_at_seq=is_seq_chosen))
        if list(mod["main"].attrs["output_names"]) == [task_output]:
            mod["main"] = mod["main"].with_attr(IGNORES_PADDING, True)
    return sample.attach(mod, params, found), params


def _usual_seq(module: torch.nn.Module, longest_text: int | None) -> Extent:
    if module.main_input_name == "input_values":
        return 16000  # A second of sound.
    seq = max(_USUAL_SEQ, longest_text or 0)
    seq = min(seq, max_length(module) or min(seq, _TOKENS_A_BATCH // _FEWEST_TEXTS))
    return (1, seq) if longest_text else seq


def usual_batch(seq: Any) -> int:
    longest = np.max(seq) if np.issubdtype(np.asarray(seq).dtype, np.integer) else 1
    return int(np.clip(_TOKENS_A_BATCH // max(longest, 1), _FEWEST_TEXTS, _MOST_TEXTS))


def kept_in_fp32(module: torch.nn.Module, dtype: str | None) -> frozenset[str]:
    """The weights that transformers would leave in fp32 when it loads `module` in `dtype`."""
    globs = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
    globs += (getattr(module, "_keep_in_fp32_modules", None) or ()) if dtype == "float16" else ()
    names = (name for name, _ in module.named_parameters(remove_duplicate=False))
    patterns = [glob.replace("*", ".*") for glob in globs]
    return frozenset(name for name in names if any(re.search(each, name) for each in patterns))
