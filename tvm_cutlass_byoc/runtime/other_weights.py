"""Fits another checkpoint's weights to a build, or says what in the build they would outdate."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..errors import CutlassError
from .manifest import Manifest, TensorSpec
from .weights import FAULTS_SHOWN, Params, check_weights, digest_of

Weights = Mapping[str, np.ndarray]

# How a weight's name ends in a build, and in a checkpoint that is old or stores tied weights once.
_ALIASES = {
    r"(?<=LayerNorm\.)weight$": "gamma",
    r"(?<=LayerNorm\.)bias$": "beta",
    r"\.decoder\.bias$": ".bias",
}
_TIED_HEAD = re.compile(r"(lm_head|decoder|vocab_projector)\.weight$")
_EMBEDDING = re.compile(r"(word_embeddings|tok_embeddings|embed_tokens|wte)\.weight$")
_STATISTIC = re.compile(r"running_(mean|var)$")
_LAYER = re.compile(r".*?(^|\.)\d+\.")  # A name, up to the number of its layer.


def other_weights(
    manifest: Manifest, given: Weights, source: object, read_own: Callable[[], Weights]
) -> dict[str, np.ndarray]:
    """`given`, under the build's names and types. `read_own` gives the folder's own weights."""
    weights = fit_weights(manifest.weights, given, source, manifest.compiled_in)
    if cause := _tie_to_own_weights(manifest, given):
        own = read_own()
        if not all(np.array_equal(own.get(name, ()), weights[name]) for name in weights):
            raise _outdated(source, cause)
    return weights


def _tie_to_own_weights(manifest: Manifest, given: Weights) -> str | None:
    """What the build holds that suits only the weights that it was compiled with."""
    if manifest.is_float8:
        return "scales in fp8 for its own weights"
    is_recorded = manifest.format_version > 1 and isinstance(given, Params)
    has_bytes = any(np.dtype(spec.dtype).itemsize == 1 for spec in manifest.weights)
    if has_bytes and not is_recorded and (manifest.compiled_in or manifest.format_version == 1):
        return "the scales of its own quantized weights"
    if manifest.format_version == 1 and _shows_batch_norm(manifest):
        return "the statistics of its own batch norms"
    return None


def _shows_batch_norm(manifest: Manifest) -> bool:
    """Format 1 shows one as a gain and a shift after a layer, in a model that calls no norm."""
    shapes = [spec.shape for spec in manifest.weights]
    is_affine = (shapes[n + 1 : n + 3] == [x[:1]] * 2 for n, x in enumerate(shapes) if x[1:])
    is_pytorch = all(spec.name.endswith(("weight", "bias")) for spec in manifest.weights)
    has_no_norm = re.search("(?<!and )norm|moments", manifest.explanation or "norm") is None
    return is_pytorch and has_no_norm and any(is_affine)


def _outdated(source: object, cause: str) -> CutlassError:
    return CutlassError(
        f"The weights in {source} need a build of their own, since this one holds {cause}. "
        "Compile that model."
    )


def fit_weights(
    specs: Sequence[TensorSpec], given: Weights, source: object, compiled_in: Mapping[str, str] = {}
) -> dict[str, np.ndarray]:
    """The weights of a checkpoint, under the build's names and in its floating-point types."""
    prefix, stored = _stored_names([spec.name for spec in specs], given)
    weights = {
        spec.name: _converted(given[stored[spec.name]], spec, source)
        for spec in specs
        if spec.name in stored
    }
    constants = {prefix + name: digest for name, digest in compiled_in.items()}
    unused = sorted(given.keys() - stored.values() - constants.keys())
    # More layers than the build has mean another architecture, and not just another head.
    patterns = {re.sub(r"\d+", "0", name) for name in stored.values()}
    foreign = [n for n in unused if len(stored) < len(specs) or re.sub(r"\d+", "0", n) in patterns]
    check_weights(specs, weights | {name: given[name] for name in foreign}, source)
    for name, digest in constants.items():
        if not _agrees(given, name, digest):
            raise _outdated(source, f"another {name} as a constant")
    unused = [name for name in unused if _is_learned(given[name])]
    used = {_module_of(name) for name in stored.values()}
    for name in unused:
        is_inner = _module_of(name) in used - {prefix} and name.endswith(("weight", "bias"))
        if is_inner or _STATISTIC.search(name):
            raise _outdated(source, f"no {name}, or another as a constant")
    if unused:
        more = f" and {len(unused) - FAULTS_SHOWN} more" if len(unused) > FAULTS_SHOWN else ""
        shown = ", ".join(unused[:FAULTS_SHOWN]) + more
        warnings.warn(f"The model does not use these weights of {source}: {shown}.", stacklevel=6)
    return weights


def _agrees(given: Weights, name: str, digest: str) -> bool:
    """Whether `given` has this constant. A file may leave out what its model's code computes."""
    if name in given:
        return digest_of(np.asarray(given[name])) == digest
    if not isinstance(given, Params):
        return True
    # An exporter stores equal constants once, under the name of any of them.
    theirs = given.compiled_in
    return theirs[name] == digest if name in theirs else digest in theirs.values()


def _is_learned(array: np.ndarray) -> bool:
    """Old checkpoints also hold position ids and causal masks."""
    array = np.asarray(array)
    is_mask = array.ndim > 2 and np.isin(array, (0, 1)).all()
    return "float" in array.dtype.name and array.ndim > 0 and not is_mask


def _module_of(name: str) -> str:
    """The start of a weight's name: up to its numbered layer, or else up to its own last word."""
    return layer[0] if (layer := _LAYER.match(name)) else name[: name.rfind(".") + 1]


def _stored_names(names: Sequence[str], given: Weights) -> tuple[str, dict[str, str]]:
    """A task's checkpoint puts a prefix, such as `bert.`, before the names of its encoder."""

    def match(prefix: str) -> dict[str, str]:
        found = {}
        for name in names:
            spellings = [name, *(re.sub(old, new, name) for old, new in _ALIASES.items())]
            if keys := [prefix + each for each in spellings if prefix + each in given]:
                found[name] = keys[0]
        tables = [key for key in given.keys() - found.values() if _EMBEDDING.search(key)]
        heads = [name for name in names if name not in found and _TIED_HEAD.search(name)]
        return found | ({heads[0]: tables[0]} if len(heads) == len(tables) == 1 else {})

    if len(plain := match("")) == len(names):
        return "", plain
    prefixes = {".".join(key.split(".")[:depth]) + "." for key in given for depth in (1, 2)}
    complete = [(each, found) for each in prefixes if len(found := match(each)) == len(names)]
    return complete[0] if len(complete) == 1 else ("", plain)


def _converted(array: np.ndarray, spec: TensorSpec, source: object) -> np.ndarray:
    # 8-bit floats come with scales, so they are never converted.
    floats = {"float16", "bfloat16", "float32", "float64"}
    dtypes = {str(array.dtype), spec.dtype} if isinstance(array, np.ndarray) else set()
    if len(dtypes & floats) < 2:
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(spec.dtype)
    if (lost := array[np.isinf(converted) & np.isfinite(array)]).size:
        raise CutlassError(
            f"The weight {spec.name} in {source} reaches {float(np.abs(lost).max()):.6g}, which "
            f'overflows {spec.dtype}. Compile the model with dtype="bfloat16" or "float32".'
        )
    return converted
