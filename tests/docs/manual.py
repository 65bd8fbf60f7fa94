"""Runs the Python examples of one page of the manual, in order, in the current folder.

python -m tests.docs.manual PAGE [DEVICE]

A page whose first example imports distrag must stand alone. Any other may assume the names of `PRELUDE`. A word after
```python says what an example needs, and where that is lacking it is only compiled.
"""

import ast
import gzip
import sys
import warnings
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
from correctionlib import schemav2 as schema
from markdown_it import MarkdownIt

import distrag
from distrag.demo import adl
from distrag.demo.files import write_samples, write_tree

NEEDS = ("gpu", "farm", "network")
PRELUDE = """
import awkward as ak, correctionlib, dask, dask_awkward as dak, hist, hist.dask, numpy as np, uproot
from distributed import Client
import distrag

distrag.enable()
events = distrag.read("data/*.root")
jets = ak.zip({name: events[f"Jet_{name}"] for name in ("pt", "eta", "phi", "mass")})
muons = ak.zip({name: events[f"Muon_{name}"] for name in ("pt", "eta", "phi", "mass", "charge")})
resolution = 0.1
"""


def write_files(folder):
    """events.root, events.parquet, data/*.root, data/*.parquet and muons.json.gz."""
    write_samples(folder / "data", files=2, events=1000)
    events = adl.events(1000)
    for name in ("events.parquet", "data/sample-0.parquet", "data/sample-1.parquet"):
        ak.to_parquet(events, folder / name)
    for name in ("run", "luminosityBlock", "event"):  # coffea insists on them
        events[name] = np.arange(len(events))
    write_tree(folder / "events.root", events)
    with uproot.update(folder / "events.root") as file:
        file.mktree("Runs", {"genEventSumw": "float64"}).extend({"genEventSumw": np.array([1000.0])})
    kinds = {"abseta": "real", "pt": "real", "variation": "string"}
    correction = schema.Correction(
        name="id",
        version=1,
        inputs=[schema.Variable(name=name, type=kind) for name, kind in kinds.items()],
        output=schema.Variable(name="weight", type="real"),
        data=schema.Binning(nodetype="binning", input="pt", edges=[0, 30, 100], content=[0.9, 0.95], flow="clamp"),
    )
    text = schema.CorrectionSet(schema_version=2, corrections=[correction]).model_dump_json(exclude_unset=True)
    (folder / "muons.json.gz").write_bytes(gzip.compress(text.encode()))


def examples(page):
    """(source, needs). Blank lines in front make a traceback give the page's own line."""
    fences = [token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]
    found = [("\n" * (token.map[0] + 1) + token.content, token.info.split()) for token in fences]
    return [(source, set(words[1:])) for source, words in found if words[:1] in (["python"], ["py"])]


def imports_distrag(source):
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import)]
    return any(alias.name == "distrag" for node in imports for alias in node.names)


def run(page, device="cpu"):
    found, names = examples(page), {"__name__": "__main__"}
    warnings.simplefilter("error", distrag.FallbackWarning)
    if not imports_distrag(found[0][0]):
        exec(PRELUDE, names)
    for source, needs in found:
        assert needs <= set(NEEDS), f"after ```python, {page.name} may only say one of {NEEDS}, not {needs}"
        code = compile(source, page, "exec")
        if needs <= {device}:
            assert "://" not in source, f"an example with a URL starts with ```python network:\n{source.strip()}"
            exec(code, names)
    if "client" in names:
        names["client"].close()


if __name__ == "__main__":
    run(Path(sys.argv[1]), *sys.argv[2:])
