"""Sends a correction to workers without the rest of its set, which may be a hundred times as large."""

from __future__ import annotations

import json
import re
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any

from distrag.trace.libraries.corrections.correctionlib_adapter import is_compound

_HIGH = "correctionlib.highlevel"
_SIMPLE, _COMPOUND = "corrections", "compound_corrections"
_MOST_KEPT = 256
_PUNCTUATION = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder(parse_float=len).raw_decode


def is_correction(x: object) -> bool:
    high = sys.modules.get(_HIGH)
    return high is not None and type(x) in (high.Correction, high.CompoundCorrection)


def reduced(correction: Any) -> Any:
    """For a pickler's `reducer_override`."""
    kind, context = _COMPOUND if is_compound(correction) else _SIMPLE, correction._context
    try:
        return _restored, (
            _excerpt(context._data, context.schema_version, kind, correction.name),
            kind,
            correction.name,
        )
    except json.JSONDecodeError:  # correctionlib reads more than JSON, such as Inf; then the whole set is sent
        return NotImplemented


def _restored(text: str, kind: str, name: str) -> Any:
    return (_loaded(text).compound if kind == _COMPOUND else _loaded(text))[name]


@lru_cache(maxsize=_MOST_KEPT)
def _loaded(text: str) -> Any:
    return import_module(_HIGH).CorrectionSet(text)


@lru_cache(maxsize=_MOST_KEPT)
def _excerpt(whole: str, version: int, kind: str, name: str) -> str:
    """A set of only what one correction needs. It is one object for all uses, which a pickle then holds once."""
    texts = _texts(whole)
    compound = texts[kind, name] if kind == _COMPOUND else ""
    simple = ",".join(texts[_SIMPLE, x] for x in dict.fromkeys(json.loads(compound)["stack"] if compound else [name]))
    return f'{{"schema_version":{version},"{_SIMPLE}":[{simple}],"{_COMPOUND}":[{compound}]}}'


@lru_cache(maxsize=16)
def _texts(whole: str) -> dict[tuple[str, str], str]:
    """Each correction as the set writes it, by its kind and name.

    Parsing and writing it again would not do: correctionlib may read two spellings of one number differently.
    """

    def next_token(place: int) -> int:
        return _PUNCTUATION.match(whole, place).end()  # type: ignore[union-attr]

    texts, place = {}, whole.index("{") + 1
    while whole[place := next_token(place)] != "}":
        kind, place = _decode(whole, place)
        if kind in (_SIMPLE, _COMPOUND) and whole[next_token(place)] == "[":
            place = next_token(place) + 1
            while whole[start := next_token(place)] != "]":
                each, place = _decode(whole, start)
                texts[kind, each["name"]] = whole[start:place]
            place = start + 1
        else:
            _, place = _decode(whole, next_token(place))
    return texts
