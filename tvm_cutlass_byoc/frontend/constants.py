"""Records the tensors of a source that become constants, so that `load` can refuse other ones."""

from collections.abc import Mapping

import numpy as np
import tvm

from ..backend.manifest.signature import COMPILED_IN
from ..runtime.weights import Params, digest_of


def recorded(
    mod: tvm.IRModule, params: Mapping[str, np.ndarray], constants: Mapping[str, np.ndarray]
) -> tuple[tvm.IRModule, Params]:
    digests = {name: digest_of(x) for name, x in constants.items()}
    return mod.with_attr(COMPILED_IN, digests) if digests else mod, Params(params, digests)
