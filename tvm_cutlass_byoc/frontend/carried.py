"""Files that travel with a module into its compiled folder, such as a tokenizer's."""

from collections.abc import Mapping

import numpy as np
import tvm

FILES = "cutlass.files"


def with_files(mod: tvm.IRModule, files: Mapping[str, bytes]) -> tvm.IRModule:
    """`files` are by their paths in the folder."""
    tensors = {name: tvm.runtime.tensor(np.frombuffer(x, np.uint8)) for name, x in files.items()}
    return mod.clone().with_attr(FILES, tensors)


def files_of(mod: tvm.IRModule) -> dict[str, bytes]:
    return {str(name): data.numpy().tobytes() for name, data in (mod.get_attr(FILES) or {}).items()}
