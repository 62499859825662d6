"""The format of a results file: a JSON object with one result per case.

A result has the keys of `collect_provenance`, `size`, any settings of the case, and either `entries` or the reason
for having none, under NOT_MEASURED or FAILED. An entry has either metrics or one of those two keys.
"""

import json
from pathlib import Path
from typing import Any

from caffe.system.atomic_write import write_text
from faceverify.errors import InputError
from faceverify.performance.suite import FAILED, NOT_MEASURED, Entries
from faceverify.storage.provenance import collect_provenance

type Result = dict[str, Any]
type Results = dict[str, Result]


def create_result(entries: Entries, libraries: list[str], **settings: object) -> Result:
    """Return a result of size "full" with `entries`, `settings`, and provenance with the versions of `libraries`."""
    return collect_provenance(*libraries) | {"size": "full", **settings, "entries": entries}


def read_results(path: Path) -> Results:
    """Return the results in the JSON file `path`, or {} if it does not exist.

    Raises InputError if the file has another format.
    """
    if not path.exists():
        return {}
    try:
        results = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(results, dict) or not all(isinstance(item, dict) and "size" in item for item in results.values()):
        raise InputError(f"{path} is not a benchmark results file (JSON objects with a `size` key); change --out")
    return results


def write_results(path: Path, results: Results) -> None:
    write_text(path, json.dumps(results, indent=1) + "\n")


def merge_result(path: Path, name: str, result: Result) -> bool:
    """Store `result` under `name` in the results file at `path`, and return whether it was stored.

    A result is not stored if it has a failure, or if it lacks a measurement that the stored result has.
    """
    results = read_results(path)
    if list_failures(result) or _has_fewer_measurements(result, results.get(name, {})):
        return False
    write_results(path, results | {name: result})
    return True


def list_failures(result: Result) -> list[str]:
    """Return the error messages in `result`: one if its setup failed, and otherwise one per failed entry."""
    if FAILED in result:
        return [result[FAILED]]
    return [f"{name}: {metrics[FAILED]}" for name, metrics in result.get("entries", {}).items() if FAILED in metrics]


def _has_fewer_measurements(result: Result, stored_result: Result) -> bool:
    if "entries" not in result:
        return "entries" in stored_result
    return any(
        NOT_MEASURED not in metrics and NOT_MEASURED in result["entries"].get(name, {})
        for name, metrics in stored_result.get("entries", {}).items()
    )
