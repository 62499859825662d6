"""Discovery of the data sets in `--data`, by their published directory names."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from faceverify.datasets.pair_sets.cacd import build_cacd_pairs
from faceverify.datasets.pair_sets.cfp import read_cfp
from faceverify.datasets.pair_sets.image_lookup import find_image_root, locate_image
from faceverify.datasets.pair_sets.lfw import read_lfw
from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.errors import InputError
from faceverify.evaluation.cross_validation import plan_splits
from faceverify.storage.hashing import hash_files
from faceverify.storage.step_cache import hash_step_inputs

BENCHMARK_NAMES = ("lfw", "cfp", "cacd")
# In order of preference. Matching ignores case, and treats "_" as "-".
DIRECTORY_NAMES = {
    "lfw": ("lfw", "lfw-home", "lfw-dataset", "lfw-funneled", "lfw-deepfunneled"),
    "cfp": ("cfp", "cfp-dataset"),
    "cacd": ("cacd", "cacd-vs"),
    "celeba": ("celeba", "celeba-dataset", "img-align-celeba"),
    "train": ("train",),
}
ARCHIVE_SUFFIXES = (".bin", ".rec", ".tsv", ".zip", ".tar", ".tgz", ".gz")


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A test set. `image_paths` maps the published path of every image in `pair_sets` to its file."""

    name: str
    directory: Path
    pair_sets: list[PairSet]
    image_paths: dict[str, Path]

    @cached_property
    def images_hash(self) -> str:
        return hash_step_inputs([list(self.image_paths), hash_files(list(self.image_paths.values()))])

    @cached_property
    def pairs_hash(self) -> str:
        columns = ("first", "second", "same", "fold")
        values = [(pairs.images, [getattr(pairs, name).tolist() for name in columns]) for pairs in self.pair_sets]
        return hash_step_inputs(values)


def find_benchmarks(data_directory: Path) -> list[Benchmark]:
    """Return the benchmarks in `data_directory`.

    Raises InputError if there is none or one cannot be cross-validated, so that a run fails before any training.
    """
    benchmarks = []
    for name in BENCHMARK_NAMES:
        if directory := find_dataset_directory(data_directory, name):
            benchmarks.append(read_benchmark(name, directory))
            for pairs in benchmarks[-1].pair_sets:
                plan_splits(pairs, supervised=True)
    if not benchmarks:
        raise InputError(f"{data_directory} contains none of lfw/, cfp/ and cacd/; run `faceverify fetch_data lfw`")
    return benchmarks


def read_benchmark(name: str, directory: Path) -> Benchmark:
    """Read the pairs of the benchmark `name`, one of BENCHMARK_NAMES, and locate its images in `directory`."""
    if name == "lfw":  # the published archive has only the images, so pairs.txt may be in the parent directory
        is_in_parent = not (directory / "pairs.txt").exists() and (directory.parent / "pairs.txt").exists()
        pair_sets = [read_lfw(directory.parent if is_in_parent else directory)]
    else:
        pair_sets = read_cfp(directory) if name == "cfp" else [build_cacd_pairs()]
    image_paths: dict[str, Path] = {}
    for pairs in pair_sets:
        root = find_image_root(directory, pairs)
        image_paths |= {pairs.root + image: locate_image(directory, root + image) for image in pairs.images}
    return Benchmark(name, directory, pair_sets, dict(sorted(image_paths.items())))


def find_dataset_directory(data_directory: Path, name: str) -> Path | None:
    """Return the subdirectory of `data_directory` for the data set `name`, a key of DIRECTORY_NAMES, or None."""
    entries = sorted(data_directory.iterdir(), reverse=True) if data_directory.is_dir() else []
    for expected_name in DIRECTORY_NAMES[name]:
        for path in entries:
            if path.name.lower().replace("_", "-") != expected_name:
                continue
            if path.is_dir():
                is_nested = name == "cfp" and not (path / "Protocol").is_dir()  # the result of `unzip -d cfp`
                return (find_dataset_directory(path, name) or path) if is_nested else path
            if not path.exists():
                raise InputError(f"{path} is a symbolic link to {path.readlink()}, which does not exist")
    return None


def describe_data(data_directory: Path, benchmarks: list[Benchmark], other_paths: list[Path | None]) -> str:
    """Return text that lists `benchmarks`, the missing benchmarks, and the unused entries of `data_directory`.

    A directory or archive is unused if it contains no benchmark, no training set and none of `other_paths`.
    """
    directories = [benchmark.directory for benchmark in benchmarks]
    lines = [f"Test sets: {', '.join(map(str, directories))}"]
    if missing_names := sorted(set(BENCHMARK_NAMES) - {benchmark.name for benchmark in benchmarks}):
        lines.append(f"Not found in {data_directory}: {', '.join(f'{name}/' for name in missing_names)}")
    training_sets = [find_dataset_directory(data_directory, name) for name in ("train", "celeba")]
    used_paths = [path.absolute() for path in (*directories, *training_sets, *other_paths) if path]
    unused_names = [
        f"{path.name}/" if path.is_dir() else path.name
        for path in sorted(data_directory.absolute().glob("[!.]*"))
        if (path.is_dir() or path.suffix.lower() in ARCHIVE_SUFFIXES)
        and not any(used_path.is_relative_to(path) for used_path in used_paths)
    ]
    if unused_names:
        lines.append(f"Not used from {data_directory}: {', '.join(unused_names)}")
    return "\n".join(lines)
