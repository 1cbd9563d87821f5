"""The files that sentence-transformers saves beside a transformer: its modules and settings."""

from __future__ import annotations

import importlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checkpoints import MODULES, Checkpoint, cause_of
from .sentences import LATER_MODULES, Unsupported, reading

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The loaded model shows these settings, and `SentenceHead` reads them there.
_MODEL_SETTINGS = ("prompts", "default_prompt_name", "truncate_dim")
_TRANSFORMER_SETTINGS = (
    *("transformer_task", "modality_config", "module_output_name", "unpad_inputs"),
    *("max_seq_length", "do_lower_case", "query_length", "document_length"),
    *("processing_kwargs", "processor_kwargs", "tokenizer_args"),
)
# These keys say how to use the outputs, or who wrote the folder.
_NOTES = ("similarity_fn_name", "activation_fn", "__version__", "requirements")
# These arguments of `from_pretrained` are ours to choose, or the loaded transformer shows them.
_LOADING_SETTINGS = (
    *("dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "use_safetensors"),
    *("low_cpu_mem_usage", "add_pooling_layer"),
)


@dataclass(frozen=True)
class SentenceFolder:
    root: Checkpoint
    modules: list[dict[str, Any]]
    transformer: Checkpoint
    transformer_settings: dict[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> SentenceFolder | None:
        """None for a plain checkpoint. A subfolder may name the whole model, or its transformer."""
        for root in [checkpoint, checkpoint.root] if checkpoint.subfolder else [checkpoint]:
            if not (modules := root.read_json(MODULES)):
                continue
            transformer = root.within(modules[0].get("path", ""))
            if checkpoint in (root, transformer):
                found = filter(None, map(transformer.read_json, _TRANSFORMER_FILES))
                return cls(root, modules, transformer, next(found, {}))
        return None

    @property
    def kind(self) -> str:
        """The class of sentence-transformers that saved it."""
        return (self.root.read_json(_MODEL_FILE) or {}).get("model_type", "SentenceTransformer")

    @property
    def config_overrides(self) -> dict[str, Any]:
        """What the folder changes in its transformer's config.json."""
        return self._arguments("config")

    def has_head(self) -> bool:
        """False where the transformer is the whole model. Refuses what is not implemented."""
        with reading(self.root.read_json(_MODEL_FILE) or {}) as settings:
            if (kind := self.kind) not in ("SentenceTransformer", "CrossEncoder"):
                raise Unsupported(f"it is a {kind}")
            self._require_modules(list(LATER_MODULES) if kind == "SentenceTransformer" else [])
            settings.ignore("model_type", *_MODEL_SETTINGS, *_NOTES)
        with reading(self.transformer_settings, {"query_expansion": None}) as settings:
            settings.ignore(*_TRANSFORMER_SETTINGS, "config_args", "config_kwargs")
            settings.ignore("model_args", "model_kwargs", "backend")
        with reading(self._arguments("model")) as settings:
            settings.ignore(*_LOADING_SETTINGS)
        feature = self.transformer_settings.get("module_output_name")
        return len(self.modules) > 1 or feature == "sentence_embedding"

    def load(self, config: Any, dtype: str | None) -> Any:
        """The SentenceTransformer, whose transformer has the attention that `config` asks for."""
        # sentence-transformers takes a file that fails to download for one that does not exist,
        # and goes on with its defaults. It finds these in the cache.
        self.transformer.fetch_tokenizer()
        for entry in self.modules[1:]:
            fields = self.root.within(entry.get("path", "")).read_json("config.json") or {}
            # It would also put tanh in the place of an activation that it does not trust.
            if not (activation := fields.get("activation_function", "torch.")).startswith("torch."):
                raise Unsupported(f"its {activation} is code of its own, which is never run")
        attention = self._arguments("model").get("attn_implementation")
        attention = attention if attention == "eager" else config._attn_implementation
        settings = {"attn_implementation": attention} | ({"dtype": dtype} if dtype else {})
        return load_source("SentenceTransformer", self.root, settings)

    def _arguments(self, of: str) -> dict[str, Any]:
        """The keywords for the transformer's config or model. The older name takes precedence."""
        settings = self.transformer_settings
        return settings.get(f"{of}_args", settings.get(f"{of}_kwargs", {}))

    def _require_modules(self, later: list[str]) -> None:
        allowed = itertools.chain([["Transformer"]], itertools.repeat(later))
        for entry, known in zip(self.modules, allowed, strict=False):
            if not entry["type"].startswith("sentence_transformers."):
                raise Unsupported(f"its {entry['type']} is code of its own, which is never run")
            if (kind := entry["type"].rpartition(".")[2]) not in known:
                raise Unsupported(f"it has a {kind}")


def load_source(kind: str, checkpoint: Checkpoint, model_kwargs: dict[str, Any]) -> Any:
    """The model as that class of sentence-transformers loads it, on the CPU."""
    name = checkpoint.without_subfolder()
    try:
        return getattr(importlib.import_module("sentence_transformers"), kind)(
            name,
            device="cpu",
            trust_remote_code=False,
            local_files_only=Path(name).is_dir(),
            model_kwargs=model_kwargs,
            **checkpoint.root.options,
        )
    except Exception as error:  # It may be missing, and each of its modules raises its own.
        checkpoint.diagnose(error)
        raise Unsupported(f"sentence-transformers does not load it ({cause_of(error)})") from error
