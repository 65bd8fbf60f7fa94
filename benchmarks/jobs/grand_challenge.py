"""The ttbar processor of the Analysis Grand Challenge, as it stands in github.com/iris-hep/analysis-grand-challenge.

The variable AGC names the folder analyses/cms-open-data-ttbar there. Importing this module loads the processor from
it, so the workers get it too.
"""

import ast
import copy
import os
import sys
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from types import ModuleType

import awkward as ak
import correctionlib
import hist
import numpy as np
from coffea import processor
from coffea.analysis_tools import PackedSelection

FOLDER = Path(os.environ["AGC"]).resolve()
_PROCESSES = ("ttbar", "wjets", "single_top", "ttbar")
_SMEARED = "pt_res_up"


def _utilities():
    """Only the modules that the processor uses. The whole package needs the libraries for fits and plots."""
    package = sys.modules["utils"] = ModuleType("utils")
    package.__path__ = [str(FOLDER / "utils")]
    import_module("utils.systematics")
    with chdir(FOLDER):
        import_module("utils.ml").load_models()
    package.config = import_module("utils.config").config
    return package


def _processor_class():
    """The script around the class would run the whole analysis."""
    path = FOLDER / "ttbar_analysis_pipeline.py"
    script = ast.parse(path.read_text())
    script.body = [each for each in script.body if isinstance(each, ast.ClassDef)]
    names = {each.__name__: each for each in (copy, correctionlib, hist, PackedSelection)}
    names |= {"__name__": __name__, "ak": ak, "np": np, "processor": processor, "utils": _utilities()}
    exec(compile(script, path, "exec"), names)
    return names["TtbarAnalysis"]


TtbarAnalysis = _processor_class()


def analysis(has_model):
    with chdir(FOLDER):
        return TtbarAnalysis(use_inference=has_model, use_triton=False)


def metadata(dataset_number):
    return {"process": _PROCESSES[dataset_number % len(_PROCESSES)], "variation": "nominal", "nevts": 1e6}


def repeatable(result):
    """The result without the one variation whose random numbers have no seed."""
    if isinstance(result, dict):
        return {key: repeatable(value) for key, value in result.items()}
    if isinstance(result, hist.Hist):
        return {label: result[..., label] for label in result.axes["variation"] if label != _SMEARED}
    return result
