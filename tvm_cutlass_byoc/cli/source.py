"""The arguments that name a model and say how to build it, which the subcommands share."""

import argparse
import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import frontend
from ..errors import CutlassError
from ..frontend.onnx import hub
from ..runtime.manifest import LIBRARY, MANIFEST

MODEL_HELP = "a HuggingFace hub name or folder, a .onnx or .pt2 file, or a Relay or Relax .json"
HUGGINGFACE, ONNX, RELAY = "a HuggingFace model", "an ONNX file", "a Relay file"
RELAX, EXPORTED = "a Relax file", "an exported PyTorch program"
_OPTION_FLAGS = ("sm", "log", "budget", "tracker", "sizes", "quantize")
_HUB_FLAGS = ("revision", "token", "subfolder")
_IMPORT_FLAGS = ("outputs", "image_size", "choices", "decoder_seq")
_HUGGINGFACE_FLAGS = ("batch", "seq", *_IMPORT_FLAGS, *_HUB_FLAGS)
# The flags that each kind of model has no use for.
_FOREIGN_FLAGS = {
    HUGGINGFACE: ("shape", "params", "entry"),
    ONNX: (*_HUGGINGFACE_FLAGS, "params", "entry"),
    EXPORTED: (*_HUGGINGFACE_FLAGS, "params", "entry"),
    RELAY: (*_HUGGINGFACE_FLAGS, "entry"),
    RELAX: _HUGGINGFACE_FLAGS,
}


@dataclass(frozen=True)
class ImportedModel:
    mod: Any
    params: Mapping[str, Any]
    # The PyTorch module of a HuggingFace model.
    module: Any = None
    onnx: Path | None = None

    @property
    def takes_text(self) -> bool:
        return self.module is not None and self.module.main_input_name == "input_ids"


def add_model_arguments(
    parser: argparse.ArgumentParser, help: str = MODEL_HELP, flag: str | None = None
) -> None:
    named: Any = {"dest": "model", "required": True} if flag else {}
    parser.add_argument(flag or "model", metavar="MODEL", help=help, **named)
    add = parser.add_argument_group("model").add_argument
    add(
        "--batch",
        type=_extent,
        metavar="N|LOW:HIGH",
        help="HuggingFace; default 1, or a range for an embedding model or a reranker",
    )
    add("--seq", type=_extent, metavar="N|LOW:HIGH", help="HuggingFace; default 128, or likewise")
    add("--decoder-seq", type=_extent, metavar="N|LOW:HIGH", help="HuggingFace; default --seq")
    add("--choices", type=_extent, metavar="N|LOW:HIGH", help="HuggingFace; default 2")
    add("--image-size", type=_image_size, metavar="N|HEIGHTxWIDTH", help="HuggingFace")
    add("--outputs", type=_names, metavar="NAME,NAME", help="HuggingFace: the outputs to keep")
    add("--revision", metavar="NAME", help="HuggingFace: a branch, tag or commit on the hub")
    add("--token", help="HuggingFace: for a private model; default: your login, or $HF_TOKEN")
    add("--subfolder", metavar="PATH", help="HuggingFace: where the model is in its repository")
    add("--shape", type=_shape, action="append", metavar="INPUT=1:8,128", help="any file")
    add("--params", type=Path, metavar="FILE", help="Relay and Relax: the weights")
    add("--entry", metavar="NAME", help="Relax: the function to compile")
    add(
        "--dtype",
        choices=("float16", "bfloat16", "float32"),
        help="default: a file's own; for HuggingFace, float16 if the model fits it, else bfloat16",
    )


def add_build_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("build").add_argument
    add("--sm", type=int, help="compute capability; default: this machine's GPU, else 90")
    add("--no-tune", action="store_true", help="choose kernels without timing them")
    add("--quantize", choices=("float8",), help="run dense layers in fp8, at some loss")
    add("--log", metavar="FILE", help="the tuning log; default: one in the kernel cache")
    add("--budget", type=float, metavar="SECONDS", help="stop timing kernels after this long")
    add("--tracker", metavar="HOST:PORT/KEY", help="time kernels on TVM's RPC servers")
    add(
        "--size",
        type=_sizes,
        action="append",
        dest="sizes",
        metavar="batch=8,seq=128",
        help="sizes of a dynamic model that matter most",
    )
    add(
        "-O",
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of compile_model, such as threads=4",
    )


def build_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Checked now, so that a slip costs no import of a model."""
    from ..options import Options

    options = {name: getattr(arguments, name) for name in _OPTION_FLAGS}
    options |= {"tune": not arguments.no_tune, **dict(arguments.option)}
    return Options.parse(options).to_dict()


def import_model(arguments: argparse.Namespace) -> ImportedModel:
    path, kind = Path(arguments.model).expanduser(), kind_of(arguments)
    is_on_the_hub = kind == ONNX and hub.is_hub_name(arguments.model)
    for flag in _FOREIGN_FLAGS[kind]:
        if getattr(arguments, flag) and not (is_on_the_hub and flag in ("batch", "seq")):
            flag = flag.replace("_", "-")
            raise CutlassError(f"--{flag} does not apply to {kind}. See --help for what does.")
    shapes: Any = dict(arguments.shape) if arguments.shape else None
    if is_on_the_hub:
        path = Path(hub.local_path(arguments.model))
        shapes = shapes or {"input_ids": [arguments.batch or 1, arguments.seq or 128]}
    if kind == ONNX:
        return ImportedModel(*frontend.from_onnx(path, shapes, arguments.dtype), onnx=path)
    if kind == RELAY:
        mod, params = frontend.from_relay(path, arguments.params, shapes, arguments.dtype)
        _require_weights(mod["main"], declared=shapes or {})
        return ImportedModel(mod, params)
    if kind == RELAX:
        from ..frontend.relax import from_relax, saved

        params = arguments.params and saved.read_params_file(arguments.params)
        module = saved.read_module_file(path)
        mod, params = from_relax(module, params, arguments.entry, shapes, arguments.dtype)
        _require_weights(mod["main"], declared={*params, *(shapes or ())})
        return ImportedModel(mod, params)
    if kind == EXPORTED:
        frontend._require_extra("huggingface", "torch")
        from ..frontend.torch.saved import from_saved

        return ImportedModel(*from_saved(path, shapes, arguments.dtype))
    frontend._require_extra("huggingface", "torch", "transformers")
    from ..frontend.huggingface import import_module, load_model

    module = load_model(arguments.model, "float32", arguments.outputs, **hub_options(arguments))
    given = {name: getattr(arguments, name) for name in ("batch", "seq", "dtype", *_IMPORT_FLAGS)}
    options = {name: value for name, value in given.items() if value is not None}
    return ImportedModel(*import_module(module, hub=hub_options(arguments), **options), module)


def _require_weights(main: Any, declared: Container[str]) -> None:
    """A weight that --params does not supply looks like an input."""
    from ..backend.manifest.signature import inputs_read_as_weights

    if names := [name for name in inputs_read_as_weights(main) if name not in declared]:
        more = f" and {len(names) - 1} more" if names[1:] else ""
        raise CutlassError(
            f"The model's weight {names[0]!r}{more} would be an input of every call. Give the "
            "weights with --params FILE, or name each true input with --shape."
        )


def hub_options(arguments: argparse.Namespace) -> dict[str, str]:
    """For transformers' `from_pretrained`."""
    return {name: value for name in _HUB_FLAGS if (value := getattr(arguments, name))}


def tokenizer_of(model: ImportedModel, arguments: argparse.Namespace) -> Any:
    """A HuggingFace model's tokenizer, or None if it has none."""
    from ..frontend.huggingface import tokenizing
    from ..runtime.text.embedding import HEAD

    if head := getattr(model.module, HEAD, None):
        return head.tokenizer()
    return tokenizing.tokenizer_of(arguments.model, **hub_options(arguments))


def is_compiled(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST, LIBRARY))


def kind_of(arguments: argparse.Namespace) -> str:
    model = arguments.model
    if Path(model).is_dir():
        return HUGGINGFACE
    if model.lower().endswith((".json", ".json.gz")):
        from ..frontend.relax.saved import is_relax

        return RELAX if is_relax(Path(model).expanduser()) else RELAY
    if model.lower().endswith(".pt2"):
        return EXPORTED
    is_on_the_hub = hub.is_hub_name(model) and not hub_options(arguments)
    is_onnx = model.lower().endswith(".onnx") or (is_on_the_hub and hub.holds_only_onnx(model))
    return ONNX if is_onnx else HUGGINGFACE


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _image_size(text: str) -> tuple[Any, Any]:
    height, _, width = text.lower().partition("x")
    return _extent(height), _extent(width or height)


def _extent(text: str) -> int | tuple[int, int]:
    low, colon, high = text.partition(":")
    try:
        return (int(low), int(high)) if colon else int(low)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size or a range LOW:HIGH") from None


def _shape(text: str) -> tuple[str, list[int | tuple[int, int]]]:
    name, equals, sizes = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like input_ids=1:8,128")
    return name, [_extent(size) for size in sizes.split(",") if size]


def _sizes(text: str) -> dict[str, int]:
    try:
        return {name.strip(): int(size) for name, size in (p.split("=") for p in text.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=8,seq=128") from None


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
