"""Time `prepare_data` on a tenth of CelebA and on all of it, with face detection and test identity exclusion."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from faceverify.performance.results import create_result, write_results
from faceverify.performance.suite import CPU_TIME, WALL_TIME

IMAGE_COUNTS = (18_000, 180_000)


def link_subset(celeba_directory: Path, image_count: int, subset_directory: Path) -> None:
    """Fill `subset_directory` with symbolic links to the lists and first `image_count` images of `celeba_directory`."""
    (subset_directory / "img_align_celeba").mkdir(parents=True)
    for path in [*celeba_directory.glob("*.txt"), *sorted(celeba_directory.glob("*/*.jpg"))[:image_count]]:
        (subset_directory / path.relative_to(celeba_directory)).symlink_to(path.resolve())


def measure_preparation(data_directory: Path, image_count: int, work_directory: Path) -> dict[str, float]:
    link_subset(data_directory / "celeba", image_count, work_directory / "celeba")
    arguments: list[str | Path] = [work_directory / "celeba", "--out", work_directory / "out"]
    arguments += ["--exclude", data_directory / "lfw", data_directory / "cfp"]
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "faceverify", "prepare_data", *arguments])
    _, exit_status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - start_time
    if exit_status:
        sys.exit(f"prepare_data failed on {image_count:,} images with wait status {exit_status}")
    record = json.loads((work_directory / "out" / "preparation.json").read_bytes())
    return {
        "stored images": record["train_images"] + record["val_images"],
        WALL_TIME: round(wall_seconds, 1),
        CPU_TIME: round(usage.ru_utime + usage.ru_stime, 1),
        "peak memory, MB": round(usage.ru_maxrss / 1024),  # Linux reports KiB
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="contains celeba, lfw, cfp (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="results/preparation.json", help="(default: %(default)s)")
    args = parser.parse_args()
    entries = {}
    for image_count in IMAGE_COUNTS:
        with tempfile.TemporaryDirectory(dir=args.data) as work_directory:  # the larger LMDB takes 16 GB
            entries[f"{image_count:,} images"] = measure_preparation(args.data, image_count, Path(work_directory))
    write_results(args.out, {"preparation": create_result(entries, ["lmdb", "numba", "opencv-python-headless"])})


if __name__ == "__main__":
    main()
