"""The onnx package's own cases for every op that we import: each is right, or is refused."""

import importlib
import pkgutil
import re
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as shipped

from tests.support.models import serve_on_cpu
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_onnx
from tvm_cutlass_byoc.frontend.onnx.ops import CONVERTERS

# Every reason for which a case may be refused, and the ops that may give it.
REFUSALS = {
    "unsupported type (FLOAT[48]|U?INT[24])": "Cast CastLike QuantizeLinear DequantizeLinear",
    "unsupported type STRING": "Equal",
    "always saturates": "Cast CastLike QuantizeLinear",
    "is no tensor": "Identity",
    "must return one or more tensors": "SplitToSequence",
    "training mode": "BatchNormalization Dropout",
    "a key-value cache or a window": "Attention",
    "its result [1-3]": "Attention MaxPool",
    "dilated window must count": "AveragePool",
    "'antialias'|'keep_aspect_ratio_policy'|'(tf_crop_and_resize|half_pixel_symmetric)'": "Resize",
    "'reduction' of 'mean'": "ScatterElements",
}
MOST_REFUSALS = 200
CASES_IN_A_MODULE = 60  # One build serves many, since a build costs far more than a case.


def shipped_cases():
    """Importing an op's module registers its cases; `collect_testcases` would import them all."""
    ours = {op.lower() for op in CONVERTERS}
    for module in pkgutil.iter_modules(shipped.__path__):
        if module.name.replace("_", "") in ours or module.name in ("rangeop", "instancenorm"):
            with np.errstate(all="ignore"):
                importlib.import_module(f"{shipped.__name__}.{module.name}")
    cases = (case for case in shipped._NodeTestCases if len(case.model.graph.node) == 1)
    return [case for case in cases if op_of(case) in CONVERTERS and "expanded" not in case.name]


def op_of(case):
    return case.model.graph.node[0].op_type


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case, path):
    """The case's model, under names of its own, and its inputs.

    Operands become constants, last first, for as long as a size depends on one.
    """
    model = onnx.compose.add_prefix(case.model, f"{case.name}_")
    model.opset_import[0].version = max(model.opset_import[0].version, 11)  # And, Or, Not.
    names = [info.name for info in model.graph.input]
    inputs = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
    while True:
        onnx.save(model, path)
        try:
            from_onnx(path)
            return model, inputs
        except CutlassError as error:
            if "depends on the data" not in str(error):
                raise
        name, array = inputs.popitem()
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))


def faults(group, path):
    """Run cases of one opset as one model. Returns what is wrong with each that is."""
    merged, inputs = onnx.ModelProto(opset_import=group[0][1].opset_import), {}
    for _, model, arrays in group:
        merged.graph.MergeFrom(model.graph)
        inputs |= arrays
    onnx.save(merged, path)
    outputs, found = iter(serve_on_cpu(*from_onnx(path))(**inputs)), {}
    for case, _, _ in group:
        for expected in map(np.asarray, map(as_array, case.data_sets[0][1])):
            actual = next(outputs)
            # The package's tolerance is finer than bfloat16 itself.
            rtol = max(case.rtol, {"bfloat16": 2e-2, "float16": 2e-3}.get(expected.dtype.name, 0))
            try:
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                if "int" in expected.dtype.name:
                    np.testing.assert_array_equal(actual, expected)
                np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol, 1e-5)
            except AssertionError as error:
                found[case.name] = str(error)
    return found


@pytest.fixture(scope="module")
def sorted_cases(tmp_path_factory):
    """Those that import, by opset, and the message of each that does not."""
    path, accepted, refused = tmp_path_factory.mktemp("cases") / "case.onnx", defaultdict(list), {}
    for case in shipped_cases():
        try:
            model, inputs = prepared(case, path)
            # A CPU has no fp8, and TVM's stand-in for it knows neither NaN nor zero.
            if "FLOAT8" not in case.name:
                accepted[model.opset_import[0].version].append((case, model, inputs))
        except CutlassError as error:
            refused[case.name] = op_of(case), str(error)
    return accepted, refused


def test_every_case_that_imports_is_right(sorted_cases, tmp_path):
    found = {}
    for cases in sorted_cases[0].values():
        for start in range(0, len(cases), CASES_IN_A_MODULE):
            found |= faults(cases[start : start + CASES_IN_A_MODULE], tmp_path / "cases.onnx")
    assert found == {}


def test_every_refusal_is_a_known_one(sorted_cases):
    accepted, refused = sorted_cases
    assert sum(map(len, accepted.values())) > 650
    assert len(refused) <= MOST_REFUSALS
    unknown = {
        name: message
        for name, (op, message) in refused.items()
        if not any(
            re.search(reason, message) and op in ops.split() for reason, ops in REFUSALS.items()
        )
    }
    assert unknown == {}
