"""For each entry of the table of operations, a function that writes a random call of it as source text."""

import operator
import re

import awkward as ak
import numpy as np

from distrag.compiler.ir.ufuncs import UFUNCS
from tests.helpers.generators.layouts import DTYPES, WORDS

GENERATORS = {}
# How much more often than the others an entry is drawn.
WEIGHTS = {operator.getitem: 22, np.ufunc: 10, ak.flatten: 4, ak.concatenate: 4, ak.where: 3, ak.zip: 3}
WEIGHTS |= dict.fromkeys([ak.sum, ak.sort, ak.argsort, ak.fill_none, ak.pad_none, ak.cartesian, ak.combinations], 2)
_EXACT_UFUNCS = """add subtract multiply negative absolute minimum maximum fmin fmax less less_equal greater
greater_equal equal not_equal logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
invert isnan isinf isfinite floor ceil trunc sign square""".split()


class Draw:
    """What a generator draws from. `x` names the array to work on, and `known` holds all earlier values."""

    def __init__(self, rng, known, x):
        self.rng, self.known, self.x, self.array = rng, known, x, known[x]
        # Rounding may differ from here on, so no comparison or sort may follow.
        self.rounds = False

    def one(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() > 1 - probability

    def axis(self, *others):
        depth = self.array.layout.minmax_depth[1]
        if self.chance(0.02):
            return self.one(depth, -depth - 1)
        return self.one(-1, depth - 1, self.rng.randrange(depth), self.rng.randrange(-depth, 0), *others)

    def number(self):
        return self.one("1", "0", "2", "-1", "0.5", "-1.25", "True", "np.float32(1.5)", "np.int8(3)", "300", "np.nan")

    def other(self):
        """An array that is likely to broadcast with `x`."""
        arrays = [name for name, value in self.known.items() if isinstance(value, ak.Array)]
        return self.one(self.x, *[name for name in arrays if len(self.known[name]) == len(self.array)], *arrays[-1:])

    def operand(self):
        return self.number() if self.chance(0.35) else self.one(*self.known) if self.chance(0.1) else self.other()

    def field(self):
        return self.one(*self.array.fields or ["p"])

    def numeric(self):
        return f"{self.x}[{self.field()!r}]" if self.array.fields else self.x

    def without_strings(self):
        """For calls that could fail on both type and data. distrag would name the first, eager Awkward the second."""
        return f"ak.is_none({self.x})" if re.search("string|bytes|[({]", str(self.array.type)) else self.x

    def condition(self):
        axis = self.axis()
        return self.one(
            f"({self.numeric()} > {self.one(0, 1)})",
            f"({self.other()} > 0)",
            f"(ak.local_index({self.x}, axis={axis}) != 1)",
            f"(ak.num({self.x}, axis={axis or 1}) > 1)",
            f"~ak.is_none({self.x}, axis={axis})",
        )

    def options(self, **choices):
        """Some of these keyword arguments, each with one of its choices."""
        return "".join(f", {key}={self.one(*values)}" for key, values in choices.items() if self.chance(0.4))


BOTH = (True, False)


def writes(*functions):
    def register(generator):
        GENERATORS.update(dict.fromkeys(functions, generator))
        return generator

    return register


def _simple(names, arguments):
    for name in names.split():
        function = operator.attrgetter(name)(ak)
        GENERATORS[function] = lambda d, name=name: f"ak.{name}({d.x}{arguments(d)})"


def _statistic(names, arguments=lambda d: "", **choices):
    def with_options(d):
        d.rounds = True
        weight = f", weight={d.one(f'abs({d.other()})', d.number())}" if d.chance(0.3) else ""
        return f"{arguments(d)}{weight}{_reducing(d, **choices)}"

    _simple(names, with_options)


def _reducing(d, **choices):
    return f", axis={d.axis(None)}{d.options(keepdims=BOTH, mask_identity=BOTH, **choices)}"


_simple("sum prod count count_nonzero any all argmin argmax ptp nansum nanprod nanargmin nanargmax", _reducing)
_simple("min max nanmin nanmax", lambda d: _reducing(d, initial=(0, 1, 3, 1.5, -2, None)))
_statistic("mean nanmean")
_statistic("var std nanvar nanstd", ddof=(0, 1))
_statistic("moment", lambda d: f", {d.one(0, 1, 2, 3)}")
_statistic("covar corr linear_fit", lambda d: f", {d.other()}")
_simple("num local_index is_none firsts singletons", lambda d: f", axis={d.axis()}")
_simple("flatten drop_none from_regular to_regular", lambda d: f", axis={d.axis(None)}")
_simple("ravel nan_to_none run_lengths to_packed copy without_parameters str.length", lambda d: "")
_simple("sort argsort", lambda d: f", axis={d.axis(-1)}{d.options(ascending=BOTH, stable=[True])}")
_simple("pad_none", lambda d: f", {d.one(2, 0, 1, 3)}, axis={d.axis()}{d.options(clip=BOTH)}")
_simple("fill_none", lambda d: f", {d.one(d.number(), d.number(), '[]', '[1]', repr('e'))}, axis={d.axis(None)}")
_simple("mask", lambda d: f", {d.condition()}{d.options(valid_when=BOTH)}")
_simple(
    "combinations argcombinations",
    lambda d: f", {d.one(2, 2, 1, 3)}, axis={d.axis()}{d.options(replacement=BOTH, with_name=[repr('Pair')])}",
)
_simple("isclose", lambda d: f", {d.operand()}{d.options(rtol=[0.5], atol=[0.25], equal_nan=BOTH)}")
_simple("round", lambda d: f", {d.one(0, 0, -1)}")
_simple("zeros_like ones_like", lambda d: d.options(dtype=[repr(d.one(*DTYPES))]))
_simple("full_like", lambda d: f", {d.one(2, 2.5, True)}{d.options(dtype=[repr(d.one(*DTYPES))])}")
_simple("values_astype", lambda d: f", {d.one('float32', 'float64', 'bool', 'int64', 'int32', 'int8')!r}")
_simple("with_name", lambda d: f", {d.one('Thing', None)!r}")
_simple("with_parameter", lambda d: ", 'unit', 'GeV'")
_simple("with_field", lambda d: f", {d.operand()}, {d.one('new', d.field(), (d.field(), 'new'), None)!r}")
_simple("without_field", lambda d: f", {d.one(d.field(), d.field(), (d.field(), 'p'))!r}")
_simple("str.is_in", lambda d: f", {d.rng.sample(WORDS, d.one(1, 2, 3))}")


@writes(ak.nan_to_num)
def _nan_to_num(d):
    # The default stands the largest real in for infinity, and sums with that depend on their order.
    d.rounds = d.chance(0.3)
    return f"ak.nan_to_num({d.x}{d.options(nan=(2, d.other()))}{'' if d.rounds else ', posinf=9, neginf=-8'})"


@writes(ak.softmax)
def _softmax(d):
    d.rounds = True
    return f"ak.softmax({d.x}, axis={d.axis(-1)}{d.options(keepdims=BOTH, mask_identity=BOTH)})"


@writes(np.ufunc)
def _ufunc(d):
    if d.chance(0.08):
        return f"{d.x} {d.one('==', '!=')} {d.one(repr(d.one(*WORDS)), d.other())}"
    d.rounds = d.chance(0.2)
    name = d.one(*sorted(UFUNCS.keys() - {"erf", "clip", "spacing"})) if d.rounds else d.one(*_EXACT_UFUNCS)
    ufunc = getattr(np, name)
    operands = d.rng.sample([d.numeric(), d.operand()][: ufunc.nin], ufunc.nin)
    return f"np.{name}({', '.join(operands)}){f'[{d.one(0, 1)}]' if ufunc.nout > 1 else ''}"


@writes(np.clip)
def _clip(d):
    return f"np.clip({d.without_strings()}, {d.one(0, None, 0.5)}, {d.one(2, 1.5)})"


@writes(np.digitize)
def _digitize(d):
    return f"np.digitize({d.without_strings()}, {d.one([0, 1, 2.5], [3, 1, -1], [1])}{d.options(right=BOTH)})"


@writes(np.searchsorted)
def _searchsorted(d):
    sides = d.options(side=["'left'", "'right'"])
    return f"np.searchsorted({d.one([0, 1, 1, 2.5], [-1, 0, 3], [])}, {d.without_strings()}{sides})"


@writes(np.isin)
def _isin(d):
    members = d.one([3, 0, -1], "[0.5, np.nan, 1]", [True], [])
    return f"np.isin({d.without_strings()}, {members}{d.options(invert=BOTH)})"


@writes(np.interp)
def _interp(d):
    d.rounds = True
    return f"np.interp({d.without_strings()}, [-1, 0, 0, 2], [3, 1, 2, 5]{d.options(left=[-1], right=[9])})"


@writes(np.polyval)
def _polyval(d):
    d.rounds = True
    return f"np.polyval({d.one([2, 1], [0.5, 0, -1], [])}, {d.without_strings()})"


@writes(np.select)
def _select(d):
    x = d.without_strings()
    return f"np.select([{x} > 1, {x} > 0], [{d.one(1, 0.5)}, {x}]{d.options(default=[2, 0.25])})"


@writes(np.generic.astype)
def _astype(d):
    return f"ak.count({d.x}).astype({d.one(*DTYPES)!r})"


@writes(ak.where)
def _where(d):
    choices = d.rng.sample([d.x, d.operand()], 2)
    return f"{d.one('ak', 'ak', 'np')}.where({d.condition()}, {', '.join(choices)})"


@writes(ak.broadcast_arrays)
def _broadcast_arrays(d):
    return f"ak.broadcast_arrays({d.x}, {d.operand()}{d.options(depth_limit=(1, 2, None))})[{d.one(1, 0)}]"


def _several(d, arrays):
    return f"[{', '.join(arrays)}]" if d.chance(0.4) else f"{{{', '.join(map('{!r}: {}'.format, 'pqr', arrays))}}}"


@writes(ak.zip)
def _zip(d):
    arrays = _several(d, [d.x, *[d.operand() for _ in range(d.one(1, 1, 2, 0))]])
    return f"ak.zip({arrays}{d.options(depth_limit=(1, 2), optiontype_outside_record=BOTH, right_broadcast=BOTH)})"


@writes(ak.Array)
def _array(d):
    data = d.one(d.x, f"{{'p': {d.x}, 'q': {d.other()}}}")
    return f"ak.Array({data}{d.options(with_name=[repr('Thing')])})"


@writes(ak.unzip)
def _unzip(d):
    return f"ak.unzip({d.x})[{d.one(0, -1)}]"


@writes(ak.concatenate)
def _concatenate(d):
    axis = d.axis()
    if d.chance(0.05):
        return f"ak.concatenate({d.x})"
    arrays = [d.x, *[d.number() if axis and d.chance(0.15) else d.other() for _ in range(d.one(1, 1, 2))]]
    return f"ak.concatenate([{', '.join(arrays)}], axis={axis}{d.options(mergebool=BOTH)})"


def _product(name):
    def generator(d):
        arrays = _several(d, [d.x, *[d.other() for _ in range(d.one(1, 1, 1, 2))]])
        nested = d.options(nested=(True, False, [0] if arrays[0] == "[" else ["p"]))
        return f"ak.{name}({arrays}, axis={d.axis(1)}{nested})"

    return generator


GENERATORS |= {ak.cartesian: _product("cartesian"), ak.argcartesian: _product("argcartesian")}


@writes(np.repeat)
def _repeat(d):
    rows = f"ak.local_index({d.x}, axis=0)"
    return f"np.repeat({rows} * 0.5, {d.one(f'{rows} % 3', f'{rows} - 1', f'{rows}[1:2]', f'{rows}[1:]')})"


@writes(ak.unflatten)
def _unflatten(d):
    cut = d.rng.randint(0, len(d.array))
    return d.one(
        f"ak.unflatten(ak.flatten({d.x}), ak.num({d.one(d.x, d.other())}))",
        f"ak.unflatten({d.x}, {d.one(1, 2, 3)})",
        f"ak.unflatten({d.x}, {[cut, 0, len(d.array) - cut + d.chance(0.1)]})",
        f"ak.unflatten({d.x}, ak.flatten(ak.run_lengths({d.condition()}), axis=None), axis={d.axis()})",
    )


def _range(d):
    start, stop = (d.one("", "", 0, 1, 2, -1, -2, 7, -7) for _ in range(2))
    return f"{start}:{stop}{d.one('', '', '', ':2', ':-1', ':-2', ':3')}"


def _positions(d, count):
    return [d.one(0, 0, -1, -1, 1, -2, 2) for _ in range(count)]


def _index_item(d, count):
    """`count` is the length that advanced indices share, so that they broadcast."""
    roll = d.rng.random()
    if roll < 0.55:
        return d.one(":", _range(d))
    if roll < 0.7:
        return str(*_positions(d, 1))
    if roll < 0.8:
        return d.one("...", "np.newaxis", repr(d.field()) if d.array.fields else "...")
    return d.one(
        str(_positions(d, count)),
        f"np.array({_positions(d, d.one(count, 1))}, np.{d.one('int64', 'int32', 'int8')})",
        f"np.array({[[k] for k in _positions(d, 2)]})",
        str([*_positions(d, count), None]),
        str([d.chance(0.6) for _ in range(d.one(len(d.array), 2, 3))]),
    )


def _ragged_index(d):
    x, axis = d.x, d.axis()
    return d.one(
        d.condition(),
        d.condition(),
        d.condition(),
        f"ak.argsort({d.numeric()}, axis=-1)",
        f"ak.{d.one('argmin', 'argmax')}({d.numeric()}, axis=-1, keepdims=True)",
        f"ak.local_index({x}, axis={axis}) {d.one('* 0', '// 2', '* -1', '- 1', '+ 1')}",
        f"ak.mask(ak.local_index({x}, axis={axis}), {d.condition()})",
    )


@writes(operator.getitem)
def _getitem(d):
    roll, count = d.rng.random(), d.one(2, 1, 3, 0)
    if d.array.fields and d.chance(0.35):
        return f"{d.x}[{d.one(d.field(), d.field(), sorted({d.field(), d.field()}))!r}]"
    if roll < 0.4:
        return f"{d.x}[{_ragged_index(d)}{f', {_index_item(d, count)}' if d.chance(0.12) else ''}]"
    if roll < 0.46:
        table = d.one([1.5, 2.5, 4.0, 8.0, 0.5, 3.0], [[1], [], [2, 3]] * 2, WORDS)
        return f"ak.Array({table})[{d.one(f'ak.num({d.x})', f'ak.flatten(ak.local_index({d.x}), axis=None)')}]"
    items = [_index_item(d, count) for _ in range(d.rng.randint(1, d.array.layout.minmax_depth[1] + d.chance(0.1)))]
    return f"{d.x}[{', '.join(items)}]"
