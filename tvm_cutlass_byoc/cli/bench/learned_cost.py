"""The cost model that guides MetaSchedule."""

import importlib.util
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms


def learned_cost_model() -> tuple[str, Any]:
    """Its name, and the model. TVM's MLP model fails on current PyTorch, so it is no choice."""
    if importlib.util.find_spec("xgboost"):
        return "xgboost", ms.CostModel.create("xgb")
    return "scikit-learn's extra trees on MetaSchedule's features", _Forests()


@derived_object
class _Forests(ms.cost_model.PyCostModel):
    """For each task, a forest that predicts a schedule's speed as a fraction of the best one's."""

    def __init__(self) -> None:
        super().__init__()
        self._extractor = ms.feature_extractor.PerStoreFeature()
        self._samples: dict[int, list[tuple[np.ndarray, float]]] = defaultdict(list)
        self._forests: dict[int, Any] = {}

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        task = tvm_ffi.structural_hash(context.mod)
        speeds = [1 / min(map(float, result.run_secs or [math.inf])) for result in results]
        self._samples[task] += zip(self._features(context, candidates), speeds, strict=True)
        if best := max((speed for _, speed in self._samples[task]), default=0):
            features, known = map(np.array, zip(*self._samples[task], strict=True))
            self._forests[task] = ExtraTreesRegressor(max_features=0.3).fit(features, known / best)

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        if (forest := self._forests.get(tvm_ffi.structural_hash(context.mod))) is None:
            return np.random.default_rng().random(len(candidates))  # Nothing is measured yet.
        return forest.predict(self._features(context, candidates))

    def _features(self, context: Any, candidates: Sequence[Any]) -> list[np.ndarray]:
        """A schedule has a row of features for each store."""
        stores = (rows.numpy() for rows in self._extractor.extract_from(context, candidates))
        return [np.concatenate([rows.sum(0), rows.max(0, initial=0)]) for rows in stores]
