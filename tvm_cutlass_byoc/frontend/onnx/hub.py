"""ONNX files on the HuggingFace hub, as `owner/repository` or `owner/repository/path.onnx`."""

import os
import re
from pathlib import Path

from ...errors import CutlassError

PathLike = str | os.PathLike[str]

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(/(?P<file>.+\.onnx))?")
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")


def is_hub_name(name: PathLike) -> bool:
    """Not if it starts in a folder that exists here, or names a file in some folder."""
    found = isinstance(name, str) and _NAME.fullmatch(name)
    return bool(
        found
        and not found["repository"].lower().endswith(".onnx")
        and not Path(found["repository"]).parent.exists()
    )


def holds_only_onnx(name: str) -> bool:
    """Whether a repository has an ONNX file, and no weights that transformers could load."""
    try:
        files = _files(name)
    except CutlassError:
        return False
    return not any(file.endswith((".safetensors", ".bin")) for file in files) and any(
        file.endswith(".onnx") for file in files
    )


def local_path(name: PathLike) -> PathLike:
    """A hub name's file is downloaded, with any data file beside it. A path stays as it is."""
    if not (is_hub_name(name) and (found := _NAME.fullmatch(str(name)))):
        return name
    repository = found["repository"]
    files = _files(repository)
    models = [file for file in files if file.endswith(".onnx")]
    wanted = [found["file"]] if found["file"] else [*_USUAL_FILES, *models * (len(models) == 1)]
    if (model := next((file for file in wanted if file in models), None)) is None:
        raise CutlassError(
            f"{repository} has no {wanted[0]}. Its ONNX files are {models}. "
            f"Name one as {repository}/FILE."
        )
    import huggingface_hub

    parts = [file for file in files if file.startswith(model)]
    try:
        paths = {file: huggingface_hub.hf_hub_download(repository, file) for file in parts}
    except OSError as error:
        raise CutlassError(f"Cannot download {name}: {error}. Try again.") from error
    return paths[model]


def _files(repository: str) -> list[str]:
    try:
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(repository)
        except Exception:  # With no network, what an earlier call downloaded will do.
            folder = Path(huggingface_hub.snapshot_download(repository, local_files_only=True))
            return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    except (ImportError, OSError, ValueError) as error:
        raise CutlassError(
            f"{repository} does not exist here, and the HuggingFace hub did not give it. "
            "Check the path or the name."
        ) from error
