"""The tables that a benchmark fills: checked, printed, and kept as JSON and plots."""

import json
import statistics

import numpy as np

from benchmarks.reporting.timing import header, row


def assert_agree(a, b, what):
    """float32 values near an edge may land in the next bin."""
    moved = np.abs(a.astype(np.int64) - b.astype(np.int64)).sum()
    assert moved <= max(2, 1e-4 * a.sum()), f"{what}: {moved} of {a.sum()} entries differ"


class Table:
    """`cells[row][column]` is a figure. A table with `events` holds the peers' times for that many, in ms."""

    def __init__(self, title, events=None):
        self.title, self.events = title, events
        self.cells, self.ratios, self._answers = {}, {}, {}

    def put(self, line, column, figure):
        self.cells.setdefault(line, {})[column] = figure

    def time(self, query, peer, counts, ms):
        """Every peer's bin counts must agree with the first's."""
        assert_agree(self._answers.setdefault(query, counts), counts, f"{query} by {peer}")
        self.put(query, peer, ms)

    def compare(self, peer, ours):
        if found := {line: each[peer] / each[ours] for line, each in self.cells.items() if {peer, ours} <= set(each)}:
            self.ratios[f"{peer} ÷ {ours}"] = {**found, "geometric mean": statistics.geometric_mean(found.values())}

    def columns(self):
        return list(dict.fromkeys(column for each in self.cells.values() for column in each))

    def show(self):
        print(f"\n{self.title}\n")
        header("", *self.columns(), *self.ratios)
        for line in [*self.cells, *["geometric mean"] * bool(self.ratios)]:
            own = self.cells.get(line, {})
            row(line, *map(own.get, self.columns()), *[ratios.get(line) for ratios in self.ratios.values()])

    def plot(self, path):
        from matplotlib.figure import Figure

        peers, figure = self.columns(), Figure((9, 4.5), layout="constrained")
        axes, width = figure.subplots(), 0.8 / len(peers)
        for k, peer in enumerate(peers):
            rates = [self.events / 1e3 / each.get(peer, np.nan) for each in self.cells.values()]
            axes.bar(np.arange(len(rates)) + (k + 0.5) * width - 0.4, rates, width, label=peer)
        axes.set_xticks(range(len(self.cells)), self.cells)
        axes.set(yscale="log", ylabel="million events a second")
        axes.set_title(self.title.removesuffix(", ms"), fontsize="medium", wrap=True)
        figure.legend(loc="outside lower center", ncols=min(len(peers), 4))
        figure.savefig(path)


class Results:
    """A folder with results.json and plots. A table that is measured again replaces the one of its name."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "results.json"

    def add(self, name, table):
        table.show()
        kept = json.loads(self.path.read_text()) if self.path.exists() else {}
        kept[name] = {key: value for key, value in vars(table).items() if not key.startswith("_")}
        self.path.write_text(json.dumps(kept, indent=1))
        if table.events:
            table.plot(self.path.with_name(f"{name}.png"))
