"""Texts to vectors, by a model that was compiled from a sentence-transformers checkpoint."""

import functools
import itertools
import json
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CutlassError
from ..buckets import batch_bucket, length_bucket
from ..manifest import Manifest
from .tokens import Tokenizer, TokenizerSettings, Tokens

OUTPUT = "sentence_embedding"
CONFIG, TOKENIZER = "embedding/config.json", "embedding/tokenizer.json"
CONFIG_VERSION = 2
HEAD = "sentence_head"  # The names of the weights that follow the pooling start with this.
UNPOOLED = 2  # In the attention mask: a token that attention sees, and pooling leaves out.
# The prompts that `encode_query` and `encode_document` take, of which the first that exists.
TASK_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}

# Texts are sorted by length within a chunk. A longer one pads less, and delays the GPU more.
_CHUNK = 2048
_CHARACTERS_A_CHUNK = 1 << 23  # Long texts end a chunk sooner, to bound its memory.
# One worker can build arrays, under the GIL, while the other's tokenizer has every core.
_WORKERS = 2

Batch = tuple[np.ndarray, list[np.ndarray]]  # Its texts' places in a chunk, and its inputs.
# Gives the embeddings for a batch's inputs, which are in the manifest's order.
Run = Callable[[list[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class EmbeddingConfig:
    """docs/formats.md describes each field. The defaults stand for version 1, which lacks those."""

    tokenizer: TokenizerSettings
    prompts: dict[str, str]
    default_prompt_name: str | None
    pools_prompt: bool
    task_lengths: dict[str, int] = field(default_factory=dict)
    is_truncated: bool = True
    cuts_at_seq: bool = True

    @property
    def longest_text(self) -> int:
        return max([self.tokenizer.max_length, *self.task_lengths.values()])

    def max_length(self, task: str | None = None) -> int:
        return self.task_lengths.get(task or "", self.tokenizer.max_length)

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
        self.width = next(int(spec.shape[1]) for spec in manifest.outputs if spec.name == OUTPUT)
        try:
            fields = json.loads(files[CONFIG])
            if (version := fields.pop("version")) not in range(1, CONFIG_VERSION + 1):
                raise ValueError(f"this release does not read version {version}")
            settings = TokenizerSettings(**fields.pop("tokenizer"))
            self._config = EmbeddingConfig(settings, **fields)
            limits = {settings.max_length, *self._config.task_lengths.values()}
            # Where the build may not cut a text, one token more shows that the text is too long.
            most = self._highs[1] + (not self._config.cuts_at_seq)
            self._tokenizers = {
                limit: Tokenizer(
                    files[TOKENIZER].decode(), replace(settings, max_length=min(limit, most))
                )
                for limit in limits
            }
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise CutlassError(
                f"Cannot read {folder / 'embedding'}: {error}. Compile the model again."
            ) from error

    def prompt(self, name: str | None, text: str | None, task: str | None = None) -> str:
        if text is not None:
            return text
        prompts = self._config.prompts
        usual = (each for each in (TASK_PROMPTS[task] if task else ()) if each in prompts)
        name = name or next(usual, self._config.default_prompt_name)
        if name is not None and name not in prompts:
            raise CutlassError(
                f"The model has no prompt {name!r}. Its prompts are {sorted(prompts)}; "
                "pass one of those, or a text as `prompt`."
            )
        return prompts[name] if name else ""

    def kept_width(self, truncate_dim: Any) -> int:
        """How many of a vector's first values `truncate_dim` keeps."""
        if truncate_dim is None:
            return self.width
        if not isinstance(truncate_dim, int | np.integer) or truncate_dim < 1:
            raise CutlassError(f"truncate_dim is {truncate_dim!r}. Pass a positive integer.")
        if truncate_dim > self.width and self._config.is_truncated:
            raise CutlassError(
                f"truncate_dim is {truncate_dim}, but this build computes {self.width} values. "
                "Pass at most that, or compile the model with no truncate_dim of its own."
            )
        return min(int(truncate_dim), self.width)

    def stream(
        self, run: Run, texts: Iterable[str], prompt: str, task: str | None = None
    ) -> Iterator[np.ndarray]:
        """The vectors in order, a chunk at a time. Only a few chunks of texts are ever held."""
        work = functools.partial(self._batches, prompt=prompt, task=task)
        chunks = in_chunks(_column(texts), _length, _CHUNK, _CHARACTERS_A_CHUNK)
        for batches in _ahead(work, chunks):
            count = sum(len(places) for places, _ in batches)
            vectors = np.empty((count, self.width), np.float32)
            for places, inputs in batches:
                vectors[places] = run(inputs)[: len(places)]
            yield vectors

    def one(self, run: Run, text: str, prompt: str, task: str | None = None) -> np.ndarray:
        """As `stream` for a lone text, whose latency is mostly Python's."""
        tokens = self._tokens([text], prompt, task)
        inputs = self._inputs(tokens, np.zeros(self._lows[0], int), self._unpooled(prompt))
        return run(inputs)[0].astype(np.float32)

    def inputs_of(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """The inputs of one call, by name. The last text fills any spare rows."""
        rows = np.arange(max(len(texts), self._lows[0])).clip(max=len(texts) - 1)
        inputs = self._inputs(self._tokens(texts, "", None), rows, 0)
        return dict(zip(self._names, inputs, strict=True))

    def _batches(self, texts: Sequence[str], prompt: str, task: str | None) -> list[Batch]:
        tokens, unpooled = self._tokens(texts, prompt, task), self._unpooled(prompt)
        fewest, most = self._lows[0], self._highs[0]
        order, batches = tokens.lengths.argsort(kind="stable"), []
        for first in range(0, len(order), most):
            places = order[first : first + most]
            height = min(max(batch_bucket(len(places)), fewest), most)
            # The shortest text fills the spare rows.
            rows = np.concatenate([places, order[:1].repeat(height - len(places))])
            batches.append((places, self._inputs(tokens, rows, unpooled)))
        return batches

    def _tokens(self, texts: Sequence[str], prompt: str, task: str | None) -> Tokens:
        longest, limit = self._highs[1], self._config.max_length(task)
        tokens = self._tokenizers[limit]([prompt + text for text in texts] if prompt else texts)
        if longest >= limit:
            return tokens
        if tokens.lengths.max() > longest:
            start = texts[int(tokens.lengths.argmax())][:40]
            raise CutlassError(
                f"The text that starts {start!r} has more than the "
                f"{longest} tokens that this build takes, and sentence-transformers would not cut "
                "it there. Split it, or compile with a seq of your own, at which texts are cut."
            )
        if self._config.cuts_at_seq and tokens.lengths.max() == longest:
            warnings.warn(
                f"This build cuts texts at {longest} tokens, the seq that it was given, where "
                f"sentence-transformers cuts them at {limit}.",
                stacklevel=1,
            )
        return tokens

    def _unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens pooling leaves out."""
        pools_all = self._config.pools_prompt or not prompt
        tokenizer = self._tokenizers[self._config.max_length()]
        return 0 if pools_all else tokenizer.length_of_prompt(prompt)

    def _inputs(self, tokens: Tokens, rows: np.ndarray, unpooled: int) -> list[np.ndarray]:
        width = length_bucket(max(tokens.lengths[rows].tolist()))
        inputs = tokens.padded(rows, min(max(width, self._lows[1]), self._highs[1]))
        if unpooled:
            inputs["attention_mask"][:, :unpooled] *= UNPOOLED
        return [inputs[name] for name in self._names]


def _column(texts: Any) -> Iterable[Any]:
    """The texts in a container. A table or a dict would iterate over the names of its columns."""
    if isinstance(texts, Mapping):
        raise CutlassError(
            f"The texts are a {type(texts).__name__}. Pass a string or a list of them, such as "
            'texts["text"].'
        )
    # Arrow's tables and datasets have the first, and pandas' and Polars' the second.
    if attribute := next((x for x in ("column_names", "columns") if hasattr(type(texts), x)), None):
        if len(names := list(getattr(texts, attribute))) != 1:
            raise CutlassError(f"The texts are a table with the columns {names}. Pass one of them.")
        texts = texts[names[0]]
    if not np.iterable(texts):
        raise _not_a_text(texts)
    return texts.to_pylist() if hasattr(texts, "to_pylist") else texts


def in_chunks(
    items: Iterable[Any], size_of: Callable[[Any], int], most_items: int, most_size: int
) -> Iterator[list[Any]]:
    """Lists of the items, each of which ends once it reaches either limit."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if len(chunk) == most_items or size >= most_size:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _length(text: Any) -> int:
    if not isinstance(text, str):
        raise _not_a_text(text)
    return len(text)


def _not_a_text(value: Any) -> CutlassError:
    return CutlassError(f"One of the texts is a {type(value).__name__}. Pass strings.")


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
