"""A chunk's columns on the stand-in for a GPU: kernels take them there, and Python gets copies."""

from types import SimpleNamespace

import awkward as ak
import hist
import numpy as np
import pytest
from coffea.nanoevents import NanoAODSchema

import distrag
from distrag.engine.place import Place
from distrag.partition.decoding.targets import Target
from tests.helpers import files
from tests.helpers.cuda import memory, stand_in

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
downloads = []


class Loaded(memory.Array):
    """A column, with those of CuPy's methods that the engine calls on one."""

    flags = SimpleNamespace(c_contiguous=True)

    @classmethod
    def of(cls, values):
        return cls(len(values), values.dtype, memory.asarray(values).data)

    def __getitem__(self, part):
        return self.of(self._values[part]) if isinstance(part, slice) else self._values[part]

    def __setitem__(self, part, other):
        self._values[part] = other._values

    def __sub__(self, number):
        return self.of(self._values - number)

    def __eq__(self, other):
        return self._values == other._values

    def __array_function__(self, function, types, arguments, options):
        assert function is np.zeros_like
        return self.of(function(self._values, *arguments[1:], **options))

    def view(self, dtype):
        return self.of(self._values.view(dtype))

    def astype(self, dtype, copy=True):
        return self.of(self._values.astype(dtype))

    def cumsum(self, dtype):
        return self.of(self._values.cumsum(dtype=dtype))

    def get(self):
        downloads.append(self.dtype)
        return super().get()


class OnTheStandIn(Target):
    def adopt(self, array):
        return Loaded.of(array)


@pytest.fixture
def uploads(monkeypatch):
    """The lengths of the host's arrays that kernels were given."""
    monkeypatch.setattr(Place, "target", lambda place: OnTheStandIn(1))
    downloads.clear()
    with stand_in() as gpu:
        found, to_device = [], gpu.device.to_device
        monkeypatch.setattr(gpu.device, "to_device", lambda array: found.append(len(array)) or to_device(array))
        yield found


@pytest.mark.parametrize("step_size", [None, 70])
def test_columns_stay_on_the_device(tmp_path, uploads, step_size):
    def spectrum(events):
        pt, eta = (events.Jet.pt, events.Jet.eta) if "Jet" in events.fields else (events.Jet_pt, events.Jet_eta)
        return hist.Hist.new.Reg(20, 0, 200).Int64().fill(ak.flatten(pt[abs(eta) < 2][events.passed]))

    class Lenient(NanoAODSchema):
        error_missing_event_ids, mixins = False, {}

    paths, events = files.write_several(tmp_path, [250, 130, 300])
    for schema in (None, Lenient):
        assert distrag.run(spectrum, paths, schema=schema, step_size=step_size) == spectrum(events)
    assert downloads == uploads == []


def test_kernels_see_what_python_wrote_to_its_copy(tmp_path, uploads):
    def doubling(events):
        sums = [int(ak.sum(events.row)) for _ in range(3)]
        rows = ak.to_numpy(events.row)
        rows *= 2
        return np.array([*sums, ak.sum(events.row)])

    paths, events = files.write_several(tmp_path, [25])
    assert distrag.run(doubling, paths).tolist() == [ak.sum(events.row) * k for k in (1, 1, 1, 2)]
    assert downloads == [np.int64]
