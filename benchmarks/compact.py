"""Evaluate the compact model on all pairs of LFW and CFP, with `Verifier.embed` and cosine similarity."""

import argparse
import itertools
from pathlib import Path

from faceverify import Verifier
from faceverify.commands.common.evaluation import evaluate_pair_sets
from faceverify.datasets.pair_sets.cfp import read_cfp
from faceverify.datasets.pair_sets.image_lookup import find_image_root
from faceverify.datasets.pair_sets.lfw import read_lfw
from faceverify.evaluation.config import ScoringConfig
from faceverify.evaluation.scores import load_scores
from faceverify.performance.results import create_result, write_results
from faceverify.storage.features import Features
from faceverify.storage.hashing import compute_sha256

TARGET_FARS = (0.1, 0.01, 0.001)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lfw", type=Path, default="data/lfw")
    parser.add_argument("--cfp", type=Path, default="data/cfp")
    parser.add_argument("--out", type=Path, default="results/compact")
    args = parser.parse_args()
    verifier = Verifier.load()
    pair_sets = [read_lfw(args.lfw), *read_cfp(args.cfp)]
    paths: dict[str, Path] = {}
    for pairs, directory in zip(pair_sets, (args.lfw, args.cfp, args.cfp), strict=True):
        root = find_image_root(directory, pairs)
        paths |= {pairs.root + image: directory / (root + image) for image in pairs.images}
    features = Features(list(paths), {"embedding": verifier.embed(paths.values(), on_no_face="center")})
    evaluate_pair_sets(pair_sets, features, ScoringConfig(alpha=0, pca=0, lmnn=False), args.out)

    entries = {}
    for scores, far in itertools.product(load_scores(args.out), TARGET_FARS):
        threshold = verifier.operating_point(far).threshold
        is_accepted = scores.score >= threshold
        rates = {"FAR": is_accepted[~scores.same].mean(), "TAR": is_accepted[scores.same].mean()}
        entries[f"{scores.name}, target FAR {far}"] = {"threshold": threshold} | rates
    data = {"lfw": str(args.lfw), "cfp": str(args.cfp), "images": len(paths)}
    weights_sha256 = compute_sha256(verifier.model.net.weights)
    result = create_result(entries, ["torch", "numpy"], weights_sha256=weights_sha256, data=data)
    write_results(args.out / "run.json", {"compact": result})


if __name__ == "__main__":
    main()
