"""Pairs of a good kernel and the same kernel with one planted defect. See verdicts.py. Sizes are for 132 SMs."""

from functools import partial
from typing import NamedTuple

from benchmarks import held_out_kernels as later
from benchmarks.tunable_kernels import attention, gathered_gemm, gemm, norm, row_scan, sequence_scan


class Pair(NamedTuple):
    defect: str  # the `kind` of the step that names it
    good: partial
    bad: partial


def pair(defect, good, **planted):
    return Pair(defect, good, partial(good, **planted))


_GEMM = partial(gemm, 4224, 4096, 2048, staged_store=True)
_ATTENTION = partial(attention, 33, 2048)
_NORM = partial(norm, 16384, 4096)
_DEEP = partial(gemm, 4224, 2048, 4096, tile_n=128, tile_k=32, stages=6, staged_store=True)
_SQUARE = partial(gemm, 8448, 2048, 2048)

# The rules of the verdict were written with these at hand.
STUDIED = {
    "gemm_one_stage": pair("stages", _GEMM, stages=1),
    "gemm_spills": pair("spills", _GEMM, threads=128),
    "gemm_small_tiles": pair("tiles", _GEMM, tile_m=64, tile_n=64, threads=128),
    "gemm_last_wave": pair("last_wave", partial(gemm, 2048, 2304, 4096, tile_n=192, staged_store=True), tile_n=256),
    "gemm_lookup": pair("producer_load", partial(gathered_gemm, 4224, 2048, 2048, looked_up=False), looked_up=True),
    "attention_spills": pair("spills", _ATTENTION, threads=128),
    "attention_no_overlap": pair("overlap", _ATTENTION, tile_m=64, threads=128, stages=3),
    "attention_uneven": pair("uneven_blocks", partial(attention, 4, 8192, causal=True), longest_first=False),
    "norm_uncoalesced": pair("coalescing", _NORM, vector=1, interleaved=False),
    "norm_scalar_loads": pair("vector_loads", partial(norm, 1056, 32768, threads=256), vector=1),
    "norm_small_grid": pair("small_grid", _NORM, rows_a_block=256),
    "scan_bank_conflicts": pair("bank_conflicts", partial(row_scan, 1 << 20), padding=0),
    "scan_uncoalesced": pair("coalescing", partial(sequence_scan, 1 << 19, 64), by_step=False),
    "gemm_two_stages": pair("stages", _DEEP, stages=2),
    "gemm_unpipelined": pair("stages", _SQUARE, stages=0),
    "gemm_huge_tiles": pair("spills", _SQUARE, tile_m=256),
    "gemm_narrow_tiles": pair("tiles", _SQUARE, tile_n=32, threads=128),
    "gemm_lookup_small": pair(
        "producer_load", partial(gathered_gemm, 2112, 2048, 2048, looked_up=False, tile=64, tile_k=64), looked_up=True
    ),
    "attention_wide_spills": pair("spills", partial(attention, 33, 1024, dim=256, tile_n=64), threads=128),
    "attention_short_tiles": pair("tiles", partial(attention, 22, 3072), tile_n=32),
    "attention_last_wave": pair(
        "last_wave", partial(attention, 12, 1536, tile_m=192, tile_n=64, threads=384), tile_m=128, threads=256
    ),
    "attention_narrow_no_overlap": pair("overlap", partial(attention, 33, 2048, dim=64), tile_m=64, threads=128),
    "attention_narrow_uneven": pair(
        "uneven_blocks", partial(attention, 3, 12288, dim=64, causal=True), longest_first=False
    ),
    "norm_strided_pairs": pair("coalescing", partial(norm, 8192, 8192, threads=256), vector=2, interleaved=False),
    "norm_narrow_loads": pair("vector_loads", partial(norm, 264, 65536, threads=512), vector=1),
    "scan_wide_conflicts": pair(
        "bank_conflicts", partial(row_scan, 1 << 19, width=64, passes=2, threads=64), padding=0
    ),
}

_LINEAR = partial(later.linear, 3, 2816, 2048, 3072)
_GROUPED = partial(later.grouped_attention, 3, 16, 1408, 3072)
_HEADS = partial(later.head_norm, 1 << 16, 1024)

# These were written after the rules were first fixed.
HELD_OUT = {
    "grouped_no_overlap": pair("overlap", _GROUPED, tile_m=64, threads=128),
    "grouped_spills": pair("spills", partial(_GROUPED, dim=192, tile_n=64), threads=128),
    "grouped_short_tiles": pair("tiles", partial(_GROUPED, dim=64, tile_n=192), tile_n=32),
    "grouped_uneven": pair("uneven_blocks", partial(later.grouped_attention, 8, 4, 1024, 12288, order=-1), order=1),
    "grouped_paged": pair("producer_load", partial(_GROUPED, dim=64, tile_n=64, stages=3), paged=True),
    "linear_one_stage": pair("stages", _LINEAR, stages=1),
    "linear_small_tiles": pair("tiles", _LINEAR, tile_m=64, tile_k=32, threads=128),
    "linear_spills": pair("spills", partial(later.linear, 2, 2112, 2304, 2048, 192, 192, threads=384), threads=128),
    "linear_last_wave": pair(
        "last_wave",
        partial(later.linear, 1, 2304, 1920, 8192, tile_m=192, tile_n=192, threads=384),
        tile_m=256,
        tile_n=128,
        threads=256,
    ),
    "split_small_grid": pair("small_grid", partial(later.split_gemm, 384, 1408, 32768, splits=4), splits=1),
    "scaled_exposed_load": pair(
        "exposed_load", partial(later.scaled_gemm, 2816, 3072, 4096, staged=True), staged=False
    ),
    "layer_norm_spills": pair("spills", partial(later.layer_norm, 2112, 16384, threads=512), threads=32),
    "layer_norm_occupancy": pair(
        "occupancy", partial(later.layer_norm, 32768, 2048, threads=128, room=2048), room=49152
    ),
    "head_norm_uncoalesced": pair("coalescing", _HEADS, lanes=1),
    "head_norm_scalar_loads": pair("vector_loads", _HEADS, vector=1),
    "chunk_scan_unpipelined": pair("stages", partial(later.chunk_scan, 132, 4096, stages=4), stages=0),
    "chunk_scan_stragglers": pair(
        "straggler",
        partial(later.chunk_scan, 2048, 4096, channels=128, long_ones=range(8)),
        long_ones=range(2040, 2048),
    ),
    "transposing_scan_conflicts": pair("bank_conflicts", partial(later.transposing_scan, 8192), padding=0),
}

_WIDE = partial(later.linear, 2, 3072, 2816, 2048, tile_m=128, tile_n=256)
_SHORT = partial(later.grouped_attention, 11, 8, 768, 2560, tile_n=160)

# These were written after the rules last changed.
FRESH = {
    "short_no_overlap": pair("overlap", partial(_SHORT, dim=64), tile_m=64, threads=128),
    "short_spills": pair("spills", _SHORT, threads=128),
    "short_small_tiles": pair("tiles", partial(_SHORT, tile_n=128, stages=3), tile_n=16),
    "long_uneven": pair(
        "uneven_blocks", partial(later.grouped_attention, 6, 8, 640, 9216, dim=64, tile_n=128, order=-1), order=1
    ),
    "wide_one_stage": pair("stages", partial(_WIDE, tile_k=32, stages=6), stages=1),
    "wide_small_tiles": pair("tiles", _WIDE, tile_n=64, tile_k=32),
    "wide_last_wave": pair("last_wave", partial(later.linear, 1, 1792, 2560, 6144, tile_m=128, tile_n=160), tile_n=256),
    "deep_small_grid": pair("small_grid", partial(later.split_gemm, 512, 2048, 16384, splits=2), splits=1),
    "deep_lookup": pair(
        "producer_load", partial(gathered_gemm, 1408, 1536, 8192, looked_up=False, tile_k=64), looked_up=True
    ),
    "row_norm_occupancy": pair("occupancy", partial(later.layer_norm, 16384, 4096, threads=256, room=4096), room=65536),
    "row_norm_spills": pair("spills", partial(later.layer_norm, 1056, 32768, threads=1024), threads=64),
    "short_norm_uncoalesced": pair("coalescing", partial(later.head_norm, 1 << 18, 256, threads=128), lanes=1),
    "narrow_scan_unpipelined": pair(
        "stages", partial(later.chunk_scan, 132, 8192, channels=128, chunk=64, stages=4), stages=0
    ),
    "narrow_scan_conflicts": pair("bank_conflicts", partial(row_scan, 1 << 19, passes=8, threads=256), padding=0),
}
SETS = {"studied": STUDIED, "held_out": HELD_OUT, "fresh": FRESH}
PAIRS = {name: pair for pairs in SETS.values() for name, pair in pairs.items()}
