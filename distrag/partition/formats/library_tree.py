"""The branches that uproot interprets. We fetch and unpack their baskets, since it lacks some of ROOT's ways."""

from __future__ import annotations

from functools import partial
from typing import Any

import awkward as ak
import numpy as np
import uproot
from uproot.interpretation.identify import UnknownInterpretation
from uproot.interpretation.objects import CannotBeAwkward

from distrag.cpu import toolchain
from distrag.partition.formats.branches import BranchSummary, Numbers
from distrag.partition.formats.host_baskets import Basket, BasketIndex, baskets_with
from distrag.partition.formats.leaf_lists import ListedLeaf, leaf_list_form, leaf_list_rows
from distrag.partition.formats.root_file import Key, RootFile
from distrag.partition.formats.tree_record import leaf_numbers
from distrag.partition.formats.uproot_adapter import LazyTree, interpretation_of, interpreted, is_group
from distrag.partition.storage import UnreadableFileError, one_line
from distrag.partition.table import invalidity

# What asking for a sound branch's form may raise. ValueError is for a C++ type name that uproot cannot parse.
UNINTERPRETABLE = (UnknownInterpretation, CannotBeAwkward, TypeError, ValueError, NotImplementedError)


def _numbers(interpretation: Any) -> Numbers | None:
    is_list = type(interpretation) is uproot.AsJagged
    content = interpretation.content if is_list else interpretation
    if type(content) is not uproot.AsDtype or not content.itemsize:
        return None
    stored = content.from_dtype.base
    if stored.kind not in "biuf" or stored != content.to_dtype.base.newbyteorder(">"):
        return None
    return Numbers(stored.name, content.inner_shape, is_list, interpretation.header_bytes if is_list else 0)


def _holds_bits(branch: Any) -> bool:
    """Whether it is the fBits of a split TObject, which uproot takes for plain numbers."""
    return branch.member("fStreamerType", none_if_missing=True) == uproot.const.kBits and not branch.branches


class LibraryTree:
    """A TTree as uproot sees it. It is not for several threads at once."""

    def __init__(self, root: RootFile, key: Key, record: memoryview) -> None:
        self._storage, self._tree = root.storage, LazyTree(root, key, record)
        self.header, self.names, self.fields = self._tree.header, self._tree.names(), self._tree.fields

    def summary(self, name: str) -> BranchSummary | None:
        if (branch := self._tree.branch(name)) is None:
            return None
        counter = branch.count_leaf and branch.count_leaf.member("fName")
        numbers = _numbers(interpretation_of(branch)) if toolchain.compiler() and not _holds_bits(branch) else None
        entries = self.header.entries if branch.branches else branch.num_entries
        total_bytes = sum(int(each.member("fTotBytes")) for each in [branch, *branch.itervalues(recursive=True)])
        counter = counter if numbers and numbers.is_list else None
        return BranchSummary(numbers, counter, entries, total_bytes, int(branch.member("fCompress")), branch.title)

    def basket_index(self, name: str) -> BasketIndex:
        return self._tree.basket_index(self._tree.branch(name))

    def form(self, name: str) -> Any:
        branch = self._tree.branch(name)
        if leaves := self._listed_leaves(branch):
            return leaf_list_form(leaves)
        return interpretation_of(branch).awkward_form(branch.file)

    def rows(self, name: str, start: int, stop: int) -> Any:
        return self._rows(self._tree.branch(name), start, stop)

    def _rows(self, branch: Any, start: int, stop: int) -> Any:
        if not is_group(branch):
            return self._own_rows(branch, branch.interpretation, start, stop)
        names = list(branch.interpretation.subbranches)
        return ak.contents.RecordArray([self._rows(branch[name], start, stop) for name in names], names, stop - start)

    def _own_rows(self, branch: Any, interpretation: Any, start: int, stop: int) -> Any:
        baskets, first = baskets_with(self._storage, self._tree.basket_index(branch), start, stop)
        if leaves := self._listed_leaves(branch):
            return leaf_list_rows(leaves, baskets, first)[start - first : stop - first]
        if _holds_bits(branch):
            baskets = [basket.without_process_ids() for basket in baskets]
        if isinstance(interpretation, uproot.AsJagged) and any(basket.starts is None for basket in baskets):
            baskets = self._with_starts(branch, baskets, first)
        try:
            layout = interpreted(branch, interpretation, baskets, start - first, stop - first)
            if problem := invalidity(layout) or (layout.length != stop - start and f"{layout.length} rows"):
                raise ValueError(f"it gave {problem}")
        except MemoryError:
            raise
        except Exception as error:
            # The baskets were in order, and uproot fails on some sound objects too.
            what = f"rows {start:,} to {stop:,} of {branch.name!r} in {self._storage.url}"
            raise UnreadableFileError(f"uproot cannot interpret {what}: {one_line(error)}") from error
        return layout

    def _with_starts(self, branch: Any, baskets: list[Basket], first: int) -> list[Basket]:
        """From the counter, whose own baskets may start at other rows."""
        if not branch.count_leaf:
            raise ValueError("a basket of lists does not say where they start")
        ends, lists = np.cumsum([basket.entries for basket in baskets]), branch.interpretation
        lengths = self._lengths(branch.count_leaf, first, first + int(ends[-1]))
        sizes = np.split(lengths * lists.content.itemsize + lists.header_bytes, ends[:-1])
        return [basket.with_sizes(own) for basket, own in zip(baskets, sizes, strict=True)]

    def _lengths(self, counter: Any, start: int, stop: int) -> np.ndarray:
        """A counter leaf's values. The top branch of a split collection holds just its length."""
        branch = counter.parent
        found = self._own_rows(
            branch, uproot.AsDtype(">i4") if is_group(branch) else branch.interpretation, start, stop
        )
        return np.asarray(ak.to_numpy(found[counter.member("fName")] if found.is_record else found), np.int64)

    def _listed_leaves(self, branch: Any) -> list[ListedLeaf] | None:
        """None unless it is a list of several leaves, all of numbers."""
        given, leaves = list(branch.member("fLeaves")), []
        if len(given) < 2 or branch.branches:
            return None
        for k, leaf in enumerate(given):
            counter, title, length = leaf.member("fLeafCount"), leaf.member("fTitle"), leaf.member("fLen")
            numbers = leaf_numbers(leaf.classname, leaf.member("fIsUnsigned"), title, length, counter is not None)
            if numbers is None or any(counter is later for later in given[k:]):
                return None
            is_outside = counter is not None and not any(counter is earlier for earlier in given)
            lengths = partial(self._lengths, counter) if is_outside else None
            leaves.append(ListedLeaf(leaf.member("fName"), numbers, counter and counter.member("fName"), lengths))
        return leaves
