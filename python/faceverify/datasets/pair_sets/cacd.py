"""The CACD-VS protocol (Chen, Chen and Hsu, ECCV 2014)."""

from faceverify.datasets.pair_sets.pair_set import Pair, PairSet


def build_cacd_pairs() -> PairSet:
    """Return the 4,000 pairs of CACD-VS, which has no pair list: the first 200 of each fold of 400 are genuine."""
    pairs = [Pair(f"{i:04d}_0.jpg", f"{i:04d}_1.jpg", same=i % 400 < 200, fold=i // 400) for i in range(4000)]
    return PairSet.from_pairs("CACD", pairs, get_identity=None, root="CACD_VS/")
