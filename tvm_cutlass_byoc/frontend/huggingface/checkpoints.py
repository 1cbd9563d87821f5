"""Where a checkpoint's files are: in a folder, or on the hub."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub as hub

from ...errors import CutlassError
from ..tracing import files

MODULES = "modules.json"  # It marks a folder that sentence-transformers saved.
_ABSENT = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".gguf", ".h5")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    options: dict[str, Any]  # The hub's options go to every function that reads a file.

    @classmethod
    def locate(cls, name: str, **options: Any) -> Checkpoint:
        """Refuses what is surely a path but holds no model, before the hub is asked for it."""
        path = Path(name).expanduser()
        checkpoint = cls(
            str(path) if path.exists() else name,
            {k: v for k, v in options.items() if v is not None},
        ).within("")
        if path.is_file():
            raise CutlassError(
                f"{name} is a file, not a folder with a config.json. Pass the folder that "
                "save_pretrained wrote, or load the module yourself and use from_torch."
            )
        if not path.exists() and (path.suffix in _WEIGHT_SUFFIXES or not _HUB_NAME.fullmatch(name)):
            raise CutlassError(
                f"Cannot load the model {name!r}: it does not exist. Check the path."
            )
        if path.exists() and not checkpoint.find("config.json"):
            folder = path / checkpoint.subfolder
            if checkpoint.find("adapter_config.json"):
                raise CutlassError(
                    f"{folder} holds an adapter but no base model. Save the base model into that "
                    "folder with save_pretrained."
                )
            if not checkpoint.find(MODULES):
                raise CutlassError(
                    f"{folder} is not a folder with a config.json. "
                    "Pass the folder that save_pretrained wrote."
                )
        return checkpoint

    @property
    def subfolder(self) -> str:
        return self.options.get("subfolder", "")

    @property
    def root(self) -> Checkpoint:
        return Checkpoint(self.name, {k: v for k, v in self.options.items() if k != "subfolder"})

    def within(self, folder: str) -> Checkpoint:
        if (path := Path(self.subfolder, folder)) == Path():
            return self.root
        return Checkpoint(self.name, self.options | {"subfolder": str(path)})

    def without_subfolder(self) -> str:
        """A name or a folder for the checkpoint, for a library that takes no subfolder."""
        if not self.subfolder:
            return self.name
        root = self.name
        if not Path(root).is_dir():
            pattern = f"{self.subfolder}/*"
            root = hub.snapshot_download(root, allow_patterns=pattern, **self.root.options)
        return str(Path(root, self.subfolder))

    def find(self, file: str) -> Path | None:
        """None if there is no such file. A hub that does not answer is an error."""
        name = Path(self.subfolder, file).as_posix()
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return Path(hub.hf_hub_download(self.name, name, **self.root.options))
        except hub.errors.LocalEntryNotFoundError as error:
            # A mirror answers with a bare status. The cache also records what a repository lacks.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            recorded = hub.try_to_load_from_cache(
                self.name, name, revision=self.options.get("revision")
            )
            if status in _ABSENT or recorded or hub.is_offline_mode():
                return None
            raise
        except hub.errors.EntryNotFoundError:
            return None

    def read_json(self, file: str) -> Any:
        path = self.find(file)
        return json.loads(path.read_bytes()) if path else None

    def fetch_tokenizer(self) -> None:
        """Fills the cache, since transformers takes a failed download for an absent file."""
        for name in ("tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens"):
            self.find(f"{name}.json")

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turns whatever the block raises into one `CutlassError`."""
        try:
            yield
        except CutlassError:
            raise
        except Exception as error:  # The hub, JSON, safetensors and pickle each raise their own.
            self.diagnose(error)
            is_local = Path(self.name).exists()
            where = "" if is_local else "No such folder exists, so the hub was asked. "
            raise CutlassError(
                f"Cannot load the model {self.name!r}: {cause_of(error)}\n{where}Pass a name on "
                "the HuggingFace hub, or a whole folder from save_pretrained. Code that comes "
                "with a model is never run: load such a model yourself and pass the module."
            ) from error

    def diagnose(self, error: BaseException) -> None:
        """Raises a `CutlassError` if a load failed for a cause that the libraries' errors hide."""
        cause: BaseException | None = error
        while cause and not isinstance(cause, httpx.TransportError):
            cause = cause.__cause__ or cause.__context__
        if cause:
            raise CutlassError(
                f"Cannot load the model {self.name!r}: no such folder exists, and a download from "
                f"the hub failed ({cause_of(cause)}). Try again, or set HF_HUB_OFFLINE=1 to use "
                "only what was downloaded before."
            ) from error
        # A clone without Git LFS holds a line of text in place of each large file.
        for path in sorted(Path(self.name, self.subfolder).glob("*")):
            if path.suffix in (".safetensors", ".bin") and path.is_file():
                with path.open("rb") as stream:
                    start = stream.read(len(files.LFS_START))
                if start == files.LFS_START:
                    raise CutlassError(f"{path} is {files.describe(start)}.")


def cause_of(error: BaseException) -> str:
    """The first line of a library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
