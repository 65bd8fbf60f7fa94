"""The one table of the codecs that compress ROOT's frames. The decoders' C++ gets its declarations from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import cramjam


class Codec(NamedTuple):
    """One way to compress a frame."""

    # Its constant in C++, and the two bytes that its frames start with.
    name: str
    tag: str
    # No sound frame grows more than this many times. That is checked before memory is taken.
    most_expansion: int
    # Decompresses into a buffer, and gives the size. It serves where the system's libraries are missing.
    in_python: Callable[[bytes | memoryview, memoryview], int]
    # The C type of each function that `host.h` may use, by library.
    libraries: dict[str, dict[str, str]]
    # A core's nanoseconds for each byte that it reads, beside about one for each that it writes.
    read_cost: int = 0
    # On a GPU, either nvCOMP decodes it under this name, or `on_gpu.py` has kernels for it, or it stays on the host.
    in_nvcomp: str | None = None
    has_kernels: bool = False


CODECS = (
    Codec(
        "ZSTD",
        "ZS",
        1 << 16,
        cramjam.zstd.decompress_into,
        {
            "libzstd.so.1": {
                "ZSTD_createDCtx": "void*()",
                "ZSTD_freeDCtx": "u64(void*)",
                "ZSTD_decompressDCtx": "u64(void*, u8*, u64, const u8*, u64)",
            }
        },
        in_nvcomp="Zstd",
    ),
    Codec(
        "LZ4",
        "L4",
        1 << 8,
        lambda data, output: cramjam.lz4.decompress_block_into(data, output, output_len=len(output)),
        {"liblz4.so.1": {"LZ4_decompress_safe": "int(const u8*, u8*, int, int)"}},
        in_nvcomp="LZ4",
    ),
    Codec(
        "ZLIB",
        "ZL",
        1 << 11,
        cramjam.zlib.decompress_into,
        {
            "libdeflate.so.0": {
                "libdeflate_alloc_decompressor": "void*()",
                "libdeflate_free_decompressor": "void(void*)",
                "libdeflate_zlib_decompress": "int(void*, const u8*, u64, u8*, u64, u64*)",
                "libdeflate_crc32": "u32(u32, const u8*, u64)",
            },
            "libz.so.1": {"uncompress": "int(u8*, u64*, const u8*, u64)"},
        },
        in_nvcomp="Deflate",
    ),
    Codec(
        "LZMA",
        "XZ",
        1 << 14,
        cramjam.xz.decompress_into,
        {
            "liblzma.so.5": {
                "lzma_stream_buffer_decode": "int(u64*, u32, void*, const u8*, u64*, u64, u8*, u64*, u64)",
                "lzma_crc32": "u32(const u8*, u64, u32)",
                "lzma_crc64": "u64(const u8*, u64, u64)",
            }
        },
        read_cost=40,
        has_kernels=True,
    ),
)
NUMBERS = {codec.name: number for number, codec in enumerate(CODECS)}
# The checksums of LZ4's frames and of RNTuple's pages are numbered after the codecs.
XXH64, XXH3 = len(CODECS), len(CODECS) + 1
LIBRARIES = {
    **{name: functions for codec in CODECS for name, functions in codec.libraries.items()},
    "libxxhash.so.0": {"XXH64": "u64(const u8*, u64, u64)", "XXH3_64bits": "u64(const u8*, u64)"},
}


def declarations() -> str:
    """The table in C++. `Libraries` has null for what the system lacks, and `in_python` gives a size or a hash."""
    rows = ", ".join(f'{{"{codec.tag}", {codec.most_expansion}}}' for codec in CODECS)
    functions = "".join(f"  Function<{kind}> {name};\n" for each in LIBRARIES.values() for name, kind in each.items())
    return f"""
enum {{ {", ".join(NUMBERS)}, XXH64, XXH3 }};
constexpr struct {{ char tag[3]; i64 most_expansion; }} CODECS[] = {{{rows}}};
template <class Signature> using Function = Signature*;
struct Libraries {{
  Function<u64(i64 codec, u8* into, i64 size, const u8* from, i64 packed)> in_python;
{functions}}};
"""
