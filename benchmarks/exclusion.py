"""Measure how many of CelebA's known CFP identities the face search of `--exclude` finds, and record the result."""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from caffe.errors import exit_on_error
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.evaluation.statistics import compute_proportion_interval
from faceverify.gallery.identity_search import IdentitySearch
from faceverify.performance.results import create_result, merge_result
from faceverify.preparation.exclusion import Exclusion

MIN_REFERENCE_COSINE = 0.55


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--celeba", type=Path, required=True, help="CelebA's root")
    add("--cfp", type=Path, required=True, help="CFP's root")
    add("--overlap", type=Path, required=True, help="a TSV of another model's `identity` and `best_cfp_cosine`")
    add("--verifier", type=Path, help="a model directory (default: the compact model)")
    add("--unlisted", type=int, default=1000, help="number of other identities to search for (default: %(default)s)")
    add("--cache", type=Path, help="directory that keeps the embeddings (default: a temporary one)")
    add("--out", type=Path, default="results/gallery.json")
    args = parser.parse_args()
    with args.overlap.open(encoding="utf-8-sig", newline="") as file:
        cosines = {row["identity"]: float(row["best_cfp_cosine"]) for row in csv.DictReader(file, dialect="excel-tab")}
    dataset = open_dataset(args.celeba, partitions=["train", "val"])
    labels = dataset.identity_labels
    unlisted = [identity for identity, label in enumerate(labels) if label not in cosines]
    identities_by_title = {
        "CFP identities": [
            index for index, label in enumerate(labels) if cosines.get(label, 0) >= MIN_REFERENCE_COSINE
        ],
        "unlisted identities": np.random.default_rng(0).permutation(unlisted)[: args.unlisted].tolist(),
    }
    entries = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        search = IdentitySearch(args.cache or Path(temporary_directory), args.verifier)
        exclusion = Exclusion.read([args.cfp], search)
        for title, identities in identities_by_title.items():
            loaders = (
                [
                    partial(dataset.load_image, index)
                    for index in np.flatnonzero(dataset.identity_indices == identity).tolist()
                ]
                for identity in identities
            )
            rate = sum(map(bool, exclusion.match_faces(loaders))) / len(identities)
            interval = list(compute_proportion_interval(rate, len(identities)))
            entries[title] = {
                "identities": len(identities),
                "exclusion rate": rate,
                "exclusion rate interval": interval,
            }
    settings = {"min_reference_cosine": MIN_REFERENCE_COSINE, "fingerprint": search.fingerprint}
    merge_result(args.out, "exclusion", create_result(entries, ["torch"], **settings))
    print(f"wrote {args.out}")


if __name__ == "__main__":
    with exit_on_error("benchmarks/exclusion.py", InputError):
        main()
