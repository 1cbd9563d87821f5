"""Tokenizes texts, or pairs of them, and runs a compiled model on them in batches."""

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
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from ...errors import CutlassError
from ..buckets import batch_bucket, length_bucket
from ..manifest import Manifest
from ..packed import PackedInputs
from .sharing import SharedCalls
from .tokens import Tokenizer, TokenizerSettings, Tokens

# The prompts that `encode_query` and `encode_document` take, of which the first that exists.
TASK_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}

# Texts are sorted by length within a chunk. A longer one pads less, and delays the GPU more.
_CHUNK = 2048
_CHARACTERS_A_CHUNK = 1 << 23  # Long texts end a chunk sooner, to bound its memory.
# One worker can build arrays, under the GIL, while the other's tokenizer has every core.
_WORKERS = 2
_FEW = 64  # A call with at most this many texts shares its batches with other threads' calls.
_SHARED_TOKENS = 1 << 14  # With its padding, a shared batch has at most this many tokens.
_SEQUENCES = list | tuple

Batch = tuple[np.ndarray, PackedInputs]  # Its texts' places in a chunk, and its inputs.
# Gives a row for each text of a batch, whose inputs are in the manifest's order.
Run = Callable[[PackedInputs], np.ndarray]


@dataclass(frozen=True)
class TextConfig:
    """docs/formats.md describes each field. The defaults stand for versions that lack those."""

    version: ClassVar[int]
    folder: ClassVar[str]  # A compiled folder holds the config and its tokenizer in this one.
    output: ClassVar[str]

    tokenizer: TokenizerSettings
    prompts: dict[str, str]
    default_prompt_name: str | None
    task_lengths: dict[str, int] = field(default_factory=dict, kw_only=True)
    cuts_at_seq: bool = field(default=True, kw_only=True)

    @property
    def longest_text(self) -> int:
        return max([self.tokenizer.max_length, *self.task_lengths.values()])

    def max_length(self, task: str | None = None) -> int:
        return self.task_lengths.get(task or "", self.tokenizer.max_length)

    def files(self, definition: str) -> dict[str, bytes]:
        """The config and the text of its tokenizer.json, by their paths in a compiled folder."""
        fields = json.dumps({"version": self.version, **asdict(self)}, indent=1)
        return dict(zip(self.file_names(), (fields.encode(), definition.encode()), strict=True))

    @classmethod
    def file_names(cls) -> tuple[str, str]:
        return f"{cls.folder}/config.json", f"{cls.folder}/tokenizer.json"

    @classmethod
    def read_files(cls, folder: Path, manifest: Manifest) -> dict[str, bytes]:
        """Nothing, unless the model has this task."""
        if any(spec.name == cls.output for spec in manifest.outputs):
            with suppress(OSError):
                return {name: (folder / name).read_bytes() for name in cls.file_names()}
        return {}


Config = TypeVar("Config", bound=TextConfig)


class TextEncoder(Generic[Config]):
    """Gives one row of the model's output for each text. Threads may share one."""

    kind: type[Config]
    lack: str  # The error for a folder that has no such files.

    def __init__(self, folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        kind = self.kind
        config, definition = map(files.get, kind.file_names())
        if config is None or definition is None:
            raise CutlassError(f"{folder} {self.lack}")
        self._names = [spec.name for spec in manifest.inputs]
        self._lows, self._highs = manifest.smallest_shapes()[0], manifest.largest_shapes()[0]
        self.width = next(int(x.shape[1]) for x in manifest.outputs if x.name == kind.output)
        self._shared, self._lone_rows = SharedCalls(), np.zeros(self._lows[0], int)
        try:
            fields = json.loads(config)
            if (version := fields.pop("version")) not in range(1, kind.version + 1):
                raise ValueError(f"this release does not read version {version}")
            settings = TokenizerSettings(**fields.pop("tokenizer"))
            self._config = kind(settings, **fields)
            limits = {settings.max_length, *self._config.task_lengths.values()}
            # Where the build may not cut a text, one token more shows that the text is too long.
            most = self._highs[1] + (not self._config.cuts_at_seq)
            self._tokenizers = {
                limit: Tokenizer(
                    definition.decode(), replace(settings, max_length=min(limit, most))
                )
                for limit in limits
            }
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise CutlassError(
                f"Cannot read {folder / kind.folder}: {error}. Compile the model again."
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

    def rows(
        self,
        run: Run,
        texts: Iterable[Any],
        prompt: str,
        task: str | None = None,
        width: int | None = None,
    ) -> np.ndarray:
        """A float32 row for each text, in order, of which the first `width` values are kept."""
        if isinstance(texts, _SEQUENCES) and 0 < len(texts) <= _FEW:
            rows = self._shared.call(self._few, list(map(self._checked, texts)), run, prompt, task)
            return rows if width in (None, self.width) else rows[:, :width].copy()
        return np.concatenate([chunk[:, :width] for chunk in self.stream(run, texts, prompt, task)])

    def stream(
        self, run: Run, texts: Iterable[Any], prompt: str, task: str | None = None
    ) -> Iterator[np.ndarray]:
        """The rows in order, a chunk at a time. Only a few chunks of texts are ever held.

        The first has no rows, so that even no texts give the width.
        """
        work = functools.partial(self._batches, prompt=prompt, task=task)
        chunks = in_chunks(self._each(texts), self._characters, _CHUNK, _CHARACTERS_A_CHUNK)
        yield np.empty((0, self.width), np.float32)
        for batches in _ahead(work, chunks):
            yield self._gathered(run, batches)

    def inputs_of(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """The inputs of one call, by name. The last text fills any spare rows."""
        rows = np.arange(max(len(texts), self._lows[0])).clip(max=len(texts) - 1)
        inputs = self._inputs(self._tokens(texts, "", None), rows, "")
        return dict(zip(self._names, inputs.padded(), strict=True))

    def _each(self, texts: Iterable[Any]) -> Iterable[Any]:
        return map(self._checked, texts)

    def _checked(self, text: Any) -> Any:
        if not isinstance(text, str):
            raise CutlassError(f"One of the texts is a {type(text).__name__}. Pass strings.")
        return text

    def _characters(self, text: Any) -> int:
        return len(text)

    def _prompted(self, texts: Sequence[Any], prompt: str) -> Sequence[Any]:
        return [prompt + text for text in texts]

    def _few(self, texts: list[Any], run: Run, prompt: str, task: str | None) -> np.ndarray:
        if len(texts) > 1:
            return self._gathered(run, self._batches(texts, prompt, task, _SHARED_TOKENS))
        # A lone text skips the sorting, since its latency is mostly Python's.
        inputs = self._inputs(self._tokens(texts, prompt, task), self._lone_rows, prompt)
        return run(inputs)[:1].astype(np.float32)

    def _gathered(self, run: Run, batches: Sequence[Batch]) -> np.ndarray:
        rows = np.empty((sum(len(places) for places, _ in batches), self.width), np.float32)
        for places, inputs in batches:
            rows[places] = run(inputs)[: len(places)]
        return rows

    def _batches(
        self, texts: Sequence[Any], prompt: str, task: str | None, most_tokens: float = np.inf
    ) -> list[Batch]:
        tokens, fewest, most = self._tokens(texts, prompt, task), self._lows[0], self._highs[0]
        order = left = tokens.lengths.argsort(kind="stable")
        batches = []
        while len(lengths := tokens.lengths[left[:most]]):
            fitting = np.count_nonzero(lengths * np.arange(1, len(lengths) + 1) <= most_tokens)
            places, left = np.split(left, [max(int(fitting), fewest)])
            height = min(max(batch_bucket(len(places)), fewest), most)
            # The shortest text fills the spare rows.
            rows = np.concatenate([places, order[:1].repeat(height - len(places))])
            batches.append((places, self._inputs(tokens, rows, prompt)))
        return batches

    def _tokens(self, texts: Sequence[Any], prompt: str, task: str | None) -> Tokens:
        longest, limit = self._highs[1], self._config.max_length(task)
        tokens = self._tokenizers[limit](self._prompted(texts, prompt) if prompt else texts)
        if longest >= limit:
            return tokens
        if tokens.lengths.max() > longest:
            start = "".join(texts[int(tokens.lengths.argmax())][:40])[:40]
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

    def _inputs(self, tokens: Tokens, rows: np.ndarray, prompt: str) -> PackedInputs:
        width = length_bucket(max(tokens.lengths.take(rows).tolist()))
        width = min(max(width, self._lows[1]), self._highs[1])
        return tokens.packed(rows, width, self._names, self._unpooled(prompt))

    def _unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens the pooling leaves out."""
        return 0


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
