"""`model`: a trained model as a function of feature arrays, on every kind of array."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

import awkward as ak
import fsspec
import numpy as np

from distrag.columns.lazy import is_lazy_array
from distrag.runtime.fused import fuse
from distrag.trace.libraries.models.booster_files import require_sound
from distrag.trace.libraries.models.boosters import PredictOptions, SavedBooster, TrainedBooster
from distrag.trace.libraries.models.onnx.sessions import TrainedOnnx
from distrag.trace.libraries.models.scoring import Scoring, Trained
from distrag.trace.standins.base import has_stand_ins, real
from distrag.trace.tracer import trace_among


class Model:
    """A trained model. It takes `features` arrays or numbers, and broadcasts them as a ufunc does."""

    def __init__(self, trained: Trained) -> None:
        self._trained, self.features = trained, trained.features

    def __call__(self, *features: Any) -> Any:
        trained = self._trained
        if len(features) != self.features:
            raise ValueError(
                f"{trained.name} takes {self.features} features, each as one argument, but was given {len(features)}"
            )
        arrays = [x for x in features if isinstance(x, ak.Array)]
        is_eager = not has_stand_ins(features) and not trace_among(features)
        if is_eager and any(ak.backend(x) == "cuda" for x in arrays):
            return fuse(Scoring(trained))(*features)
        if arrays or any(map(is_lazy_array, features)):
            return Scoring(trained)(*features)
        given = [np.asanyarray(real(x)) for x in features]
        trained.require_numbers(given)
        columns = np.broadcast_arrays(*given)
        answers = trained.on_columns([column.ravel() for column in columns]).reshape(columns[0].shape + trained.shape)
        if not any(isinstance(x, np.ma.MaskedArray) for x in given):
            return answers[()]
        is_masked = np.any(np.broadcast_arrays(*map(np.ma.getmaskarray, given)), axis=0)
        return np.ma.MaskedArray(answers, np.broadcast_to(is_masked.T, answers.T.shape).T.copy())

    def __repr__(self) -> str:
        return f"<{self._trained.name}, of {self.features} features>"


def model(source: Any) -> Model:
    """A trained model as a function of feature arrays, which broadcasts like a ufunc and runs inside the kernel.

    `source` is the path or URL of an XGBoost or ONNX file, an XGBoost booster or estimator, or an `onnx.ModelProto`.
    It is read now, and later changes to it do not count. Several outputs make a last, regular axis.
    """
    xgboost, onnx = sys.modules.get("xgboost"), sys.modules.get("onnx")
    if isinstance(source, (str, os.PathLike)):
        return Model(_from_file(os.fspath(source)))
    if xgboost and isinstance(source, xgboost.Booster):
        return Model(TrainedBooster(SavedBooster(bytes(source.save_raw())), PredictOptions()))
    if xgboost and isinstance(source, xgboost.XGBModel):
        # As in its own `predict`, training that stopped early counts up to its best round.
        rounds = source.best_iteration + 1 if hasattr(source, "best_iteration") and source.booster != "gblinear" else 0
        options = PredictOptions((0, rounds), missing=float(source.missing))
        return Model(TrainedBooster(SavedBooster(bytes(source.get_booster().save_raw())), options))
    if onnx and isinstance(source, onnx.ModelProto):
        return Model(TrainedOnnx(source.SerializeToString(), "the ONNX model"))
    raise TypeError(
        f"model takes a path, an XGBoost booster or estimator, or an onnx.ModelProto, not {type(source).__name__}; "
        "export other models to ONNX"
    )


def _from_file(path: str) -> Trained:
    name = f"the model {path!r}"
    with fsspec.open(path, compression="infer", expand=False) as file:
        try:
            content = file.read()
        except Exception as error:  # each decompressor has its own kinds
            raise ValueError(f"{name} is damaged, or could not be read to its end: {error}") from error
    saved = SavedBooster(content.lstrip())
    if not saved.content.startswith(b"{"):
        return TrainedOnnx(content, name, folder=os.path.dirname(os.path.expanduser(path)))
    try:
        require_sound(saved.content)
        return TrainedBooster(saved, PredictOptions(), name)
    except ValueError as error:  # XGBoost's errors start with a time and a place in its source, and end with a stack
        reason = re.sub(r"^\[.*?\] \S+ ", "", str(error).partition("\n")[0])
        raise ValueError(f"{name} is damaged, or is no XGBoost model: {reason}") from error
