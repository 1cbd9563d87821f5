"""ONNX files on the HuggingFace hub, as `owner/repository` or `owner/repository/path.onnx`."""

import posixpath
import re
from pathlib import Path

from ...errors import CutlassError
from ..tracing.files import PathLike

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
        files, _ = _files(name)
    except CutlassError:
        return False
    return not any(file.endswith((".safetensors", ".bin")) for file in files) and any(
        file.endswith(".onnx") for file in files
    )


def local_path(name: PathLike) -> PathLike:
    """A hub name's file is downloaded, with its external data. A path stays as it is."""
    if not (is_hub_name(name) and (found := _NAME.fullmatch(str(name)))):
        return name
    from .reader import data_files

    repository = found["repository"]
    files, are_all = _files(repository)
    models = [file for file in files if file.endswith(".onnx")]
    # The only file in the cache may be any variant of the model, such as a quantized one.
    only_one = models if are_all and len(models) == 1 else []
    wanted = [found["file"]] if found["file"] else [*_USUAL_FILES, *only_one]
    if (model := next((file for file in wanted if file in models), None)) is None:
        place = repository if are_all else f"The hub did not answer, and the cache of {repository}"
        raise CutlassError(
            f"{place} has no {wanted[0]}. Its ONNX files are {models}. "
            f"Name one as {repository}/FILE."
        )
    path = _download(repository, model)
    # The reader reports any data file that the repository lacks, or that is outside the folder.
    beside = (posixpath.join(posixpath.dirname(model), file) for file in data_files(path))
    for file in sorted(set(beside) & set(files)):
        _download(repository, file)
    return path


def _download(repository: str, file: str) -> str:
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(repository, file)
    except Exception as error:  # Its HTTP clients each raise their own kinds.
        cause = str(error) or type(error).__name__
        raise CutlassError(f"Cannot download {repository}/{file}: {cause}. Try again.") from error


def _files(repository: str) -> tuple[list[str], bool]:
    """A repository's files, and whether they are all of them or only those in the cache."""
    try:
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(repository), True
        except Exception:  # With no network, what an earlier call downloaded will do.
            folder = Path(
                huggingface_hub.snapshot_download(
                    repository, local_files_only=True, ignore_patterns="*"
                )
            )
            cached = (path for path in folder.rglob("*") if path.is_file())
            return [str(path.relative_to(folder)) for path in cached], False
    except (ImportError, OSError, ValueError) as error:
        raise CutlassError(
            f"{repository} does not exist here, and the HuggingFace hub did not give it. "
            "Check the path or the name."
        ) from error
