"""Texts to vectors, by a model that was compiled from a sentence-transformers checkpoint."""

import functools
import itertools
import json
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CutlassError
from .buckets import batch_bucket, length_bucket
from .manifest import Manifest
from .tokens import Tokenizer, TokenizerSettings, Tokens

OUTPUT = "sentence_embedding"
CONFIG, TOKENIZER = "embedding/config.json", "embedding/tokenizer.json"
CONFIG_VERSION = 1
FILES = "embedding_files"  # The attribute of a module that brings those two to `compile_model`.
HEAD = "sentence_head"  # The names of the weights that follow the pooling start with this.
UNPOOLED = 2  # In the attention mask: a token that attention sees, and pooling leaves out.

# Texts are sorted by length within a chunk. A longer one pads less, and delays the GPU more.
_CHUNK = 2048
# One worker can build arrays, under the GIL, while the other's tokenizer has every core.
_WORKERS = 2

Batch = tuple[np.ndarray, list[np.ndarray]]  # Its texts' places in a chunk, and its inputs.
# Gives the embeddings for a batch's inputs, which are in the manifest's order.
Run = Callable[[list[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class EmbeddingConfig:
    """docs/formats.md describes each field."""

    tokenizer: TokenizerSettings
    prompts: dict[str, str]
    default_prompt_name: str | None
    pools_prompt: bool

    def to_json(self) -> bytes:
        return json.dumps({"version": CONFIG_VERSION, **asdict(self)}, indent=1).encode()


def read_files(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """Nothing, unless the model embeds."""
    if any(spec.name == OUTPUT for spec in manifest.outputs):
        with suppress(OSError):
            return {name: (folder / name).read_bytes() for name in (CONFIG, TOKENIZER)}
    return {}


class Embedder:
    def __init__(self, folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        if not files:
            raise CutlassError(
                f"{folder} does not embed texts: it needs the output {OUTPUT}, and the files "
                f"{CONFIG} and {TOKENIZER}. Compile a sentence-transformers checkpoint into it."
            )
        self._names = [spec.name for spec in manifest.inputs]
        self._lows, self._highs = manifest.smallest_shapes()[0], manifest.largest_shapes()[0]
        (self.width,) = next(spec.shape[1:] for spec in manifest.outputs if spec.name == OUTPUT)
        try:
            fields = json.loads(files[CONFIG])
            if (version := fields.pop("version")) != CONFIG_VERSION:
                raise ValueError(f"this release does not read version {version}")
            settings = TokenizerSettings(**fields.pop("tokenizer"))
            self._config = EmbeddingConfig(settings, **fields)
            settings = replace(settings, max_length=min(settings.max_length, self._highs[1]))
            self._tokenize = Tokenizer(files[TOKENIZER].decode(), settings)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise CutlassError(
                f"Cannot read {folder / 'embedding'}: {error}. Compile the model again."
            ) from error

    def prompt(self, name: str | None, text: str | None) -> str:
        prompts, name = self._config.prompts, name or self._config.default_prompt_name
        if text is None and name is not None and name not in prompts:
            raise CutlassError(
                f"The model has no prompt {name!r}. Its prompts are {sorted(prompts)}; "
                "pass one of those, or a text as `prompt`."
            )
        return text if text is not None else prompts[name] if name else ""

    def stream(self, run: Run, texts: Iterable[str], prompt: str) -> Iterator[np.ndarray]:
        """The vectors in order, a chunk at a time. Only a few chunks of texts are ever held."""
        rest = iter(texts)
        chunks = iter(lambda: list(itertools.islice(rest, _CHUNK)), [])
        for batches in _ahead(functools.partial(self._batches, prompt=prompt), chunks):
            count = sum(len(places) for places, _ in batches)
            vectors = np.empty((count, int(self.width)), np.float32)
            for places, inputs in batches:
                vectors[places] = run(inputs)[: len(places)]
            yield vectors

    def one(self, run: Run, text: str, prompt: str) -> np.ndarray:
        """As `stream` for a lone text, whose latency is mostly Python's."""
        tokens = self._tokens([text], prompt)
        inputs = self._inputs(tokens, np.zeros(self._lows[0], int), self._unpooled(prompt))
        return run(inputs)[0].astype(np.float32)

    def _batches(self, texts: Sequence[str], prompt: str) -> list[Batch]:
        tokens, unpooled = self._tokens(texts, prompt), self._unpooled(prompt)
        fewest, most = self._lows[0], self._highs[0]
        order, batches = tokens.lengths.argsort(kind="stable"), []
        for first in range(0, len(order), most):
            places = order[first : first + most]
            height = min(max(batch_bucket(len(places)), fewest), most)
            # The shortest text fills the spare rows.
            rows = np.concatenate([places, order[:1].repeat(height - len(places))])
            batches.append((places, self._inputs(tokens, rows, unpooled)))
        return batches

    def _tokens(self, texts: Sequence[str], prompt: str) -> Tokens:
        if wrong := [type(text).__name__ for text in texts if not isinstance(text, str)]:
            raise CutlassError(f"One of the texts is a {wrong[0]}. Pass strings.")
        tokens = self._tokenize([prompt + text for text in texts] if prompt else texts)
        longest, theirs = self._highs[1], self._config.tokenizer.max_length
        if longest < theirs and tokens.lengths.max() == longest:
            warnings.warn(
                f"This build cuts texts at {longest} tokens, where sentence-transformers cuts "
                f"them at {theirs}. Compile it with a seq that reaches that.",
                stacklevel=1,
            )
        return tokens

    def _unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens pooling leaves out."""
        pools_all = self._config.pools_prompt or not prompt
        return 0 if pools_all else self._tokenize.length_of_prompt(prompt)

    def _inputs(self, tokens: Tokens, rows: np.ndarray, unpooled: int) -> list[np.ndarray]:
        width = length_bucket(max(tokens.lengths[rows].tolist()))
        inputs = tokens.padded(rows, min(max(width, self._lows[1]), self._highs[1]))
        if unpooled:
            inputs["attention_mask"][:, :unpooled] *= UNPOOLED
        return [inputs[name] for name in self._names]


def _ahead(work: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """`map`, in threads that keep a few items ahead. A lone item is not worth a thread."""
    first = list(itertools.islice(items, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    with ThreadPoolExecutor(_WORKERS) as pool:
        pending = deque(pool.submit(work, item) for item in first)
        for item in items:
            pending.append(pool.submit(work, item))
            yield pending.popleft().result()
        yield from (job.result() for job in pending)
