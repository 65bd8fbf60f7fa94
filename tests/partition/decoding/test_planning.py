"""How a batch is divided between a GPU and the host. It needs no GPU."""

import numpy as np
import pytest

from distrag.partition.decoding import blocks, planning
from distrag.partition.decoding.codecs import NUMBERS


def table_of(*groups):
    """Each group is a count, a codec or None, and a size."""
    rows = [(codec, size) for count, codec, size in groups for _ in range(count)]
    table = np.zeros(len(rows), blocks.BLOCK)
    table["size"], table["frames"] = [size for _, size in rows], [codec is not None for codec, _ in rows]
    table["packed"], table["codecs"] = table["size"] // 3, [(codec and 1 << NUMBERS[codec]) or 0 for codec, _ in rows]
    return table


@pytest.mark.parametrize(
    ("groups", "has_nvcomp", "on_host", "suits"),
    [
        ([(3000, "LZMA", 100_000)], False, [], True),
        ([(50, "LZMA", 100_000), (3, None, 100)], True, range(50), False),
        ([(3000, "LZMA", 100_000), (2, "LZMA", 9_000_000)], False, [3000, 3001], True),
        ([(3000, "ZSTD", 100_000)], True, [], True),
        ([(3000, "ZSTD", 100_000)], False, range(3000), False),
        ([(5, "ZLIB", 100_000), (3000, "LZMA", 100_000)], False, range(5), True),
        ([(5, None, 100_000)], False, [], True),
        ([], True, [], False),
    ],
)
def test_the_host_takes_what_a_gpu_cannot_or_would_wait_for(groups, has_nvcomp, on_host, suits):
    table = table_of(*groups)
    share = planning.host_share(table, 16, has_nvcomp)
    assert np.flatnonzero(share).tolist() == list(on_host)
    assert planning.suits_gpu(table, share) == suits


def test_a_long_block_of_short_frames_stays_on_the_gpu_unless_their_codecs_differ():
    table = table_of((3000, "LZMA", 100_000), (2, "LZMA", 9_000_000))
    table["frames"][-2:] = 90
    table["codecs"][-1] |= 1 << NUMBERS["ZSTD"]
    assert np.flatnonzero(planning.host_share(table, 16, True)).tolist() == [3001]


def test_the_hosts_blocks_come_first_in_the_workspace():
    table = table_of((1, "LZMA", 20), (1, None, 500), (1, "LZMA", 40), (1, "ZSTD", 7), (1, "ZLIB", 16))
    space = planning.workspace_for(table, np.array([False, False, True, False, True]))
    assert (space.places[[0, 2, 3, 4]].tolist(), space.from_host, space.size) == ([64, 0, 96, 48], 64, 112)


def test_each_codec_has_a_launch_with_its_longest_frames_first():
    frames = np.zeros(4, blocks.FRAME)
    frames["block"], frames["codec"] = range(4), [NUMBERS[name] for name in ("LZMA", "ZLIB", "LZMA", "ZLIB")]
    frames["at"], frames["size"], frames["packed"] = [0, 101, 202, 303], [900, 50, 200, 60], [10, 30, 90, 20]
    launches, table = planning.by_codec(frames), np.zeros(4, blocks.BLOCK)
    assert [each["block"].tolist() for each in launches.values()] == [[3, 1], [2, 0]]
    table["raw"] = [0, 7000, 0, 8000]
    rows = planning.nvcomp_rows(launches[NUMBERS["ZLIB"]], table, 1000, 4096)
    assert rows.T.tolist() == [[1305, 14, 60, 8000, 4096], [1103, 24, 50, 7000, 4112]]
    assert planning.realigned_bytes(frames) >= 16 + 24


def test_rounding_wastes_an_eighth_at_most():
    assert all(size <= planning.rounded(size) <= max(1.125 * size, size + 512) for size in range(0, 10**7, 9973))
    assert planning.rounded(100_000_000) == planning.rounded(100_100_000)
