"""Cached pipeline steps. A step's directory name includes a hash of its inputs, so variants never overwrite outputs."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from caffe.system.atomic_write import write_text
from faceverify.storage.hashing import hash_json, hash_output
from faceverify.storage.output_directory import archive_files
from faceverify.storage.provenance import collect_provenance, describe_hardware

STEP_RECORD_FILE = "step.json"
STEP_VERSION = 1  # increment it when the same inputs would produce different outputs

StepMetadata = dict[str, Any]

logger = logging.getLogger(__name__)


def hash_step_inputs(inputs: object) -> str:
    """Return a hash of STEP_VERSION and the JSON-serialisable `inputs`.

    Step directories are named after this hash, so its definition must not change.
    """
    return hash_json([STEP_VERSION, inputs])


@dataclass(frozen=True)
class Cost:
    """The estimated CPU time and disk usage of a step."""

    seconds: float = 0
    disk_bytes: float = 0


@dataclass(frozen=True, eq=False)
class Step:
    """A unit of work whose outputs are cached on disk.

    Parameters
    ----------
    prefix : Path
        The step's directory without its suffix, which is a hash of `inputs` and of the keys of `input_steps`.
    inputs : mapping
        JSON-serialisable settings, and the keys of earlier steps.
    outputs : tuple of str
        The names of the files or directories that `write_outputs` creates.
    write_outputs : callable
        Called with the step's directory, which may contain the files of an interrupted attempt. May return metadata.
    cost : Cost
        The estimated cost of `write_outputs`.
    input_steps : tuple of Step
        The step runs again when the outputs of one of these change.
    get_dependencies : callable
        The step runs again when its JSON-serialisable result changes. It covers what the directory name cannot
        include: code constants, the precision, and the results of `preceding_steps`.
    preceding_steps : tuple of Step
        The steps that must finish before `get_dependencies` can be evaluated.
    is_expensive : bool
        Whether outputs with outdated dependencies are archived instead of overwritten.
    """

    prefix: Path
    inputs: Mapping[str, Any]
    outputs: tuple[str, ...]
    write_outputs: Callable[[Path], StepMetadata | None]
    cost: Cost
    input_steps: tuple[Step, ...] = ()
    get_dependencies: Callable[[], object] = list
    preceding_steps: tuple[Step, ...] = ()
    is_expensive: bool = False

    @cached_property
    def key(self) -> str:
        return hash_step_inputs([self.inputs, [step.key for step in self.input_steps]])

    @property
    def directory(self) -> Path:
        return Path(f"{self.prefix}-{self.key[:10]}")

    @property
    def record(self) -> dict[str, Any]:
        """The contents of STEP_RECORD_FILE as a dict, or {} if the file is missing or invalid.

        The key "runs" has one entry per attempt. The keys "facts" and "outputs" exist only after a successful attempt.
        """
        try:
            return dict(json.loads((self.directory / STEP_RECORD_FILE).read_bytes()))
        except FileNotFoundError, ValueError, TypeError:
            return {}

    @property
    def metadata(self) -> StepMetadata:
        """The stored return value of `write_outputs`."""
        return self.record["facts"]

    def is_done(self) -> bool:
        """Return whether the outputs exist, are unmodified, and match the current input steps and dependencies."""
        record = self.record
        has_outputs = record.get("read") == self._read_input_hashes() and record.get("outputs") == self._hash_outputs()
        return has_outputs and not self._is_outdated()

    def is_pending(self) -> bool:
        """Return whether this step, or any step that it transitively reads, is incomplete."""
        return not self.is_done() or any(step.is_pending() for step in self.input_steps)

    def run(self) -> None:
        """Call `write_outputs`, and record the attempt in STEP_RECORD_FILE even if it fails."""
        if self.is_expensive and self._is_outdated():
            archive_directory = archive_files(sorted(self.directory.iterdir()), self.prefix.parent)
            logger.info(f"The inputs of {self.directory.name} have changed; moved its files to {archive_directory}")
        record = self.record
        runs = record.get("runs", [])
        self._rename_modified_outputs(record.get("outputs", {}), f".changed-{len(runs)}")
        attempt = collect_provenance("torch", "numpy")
        record = {"inputs": self.inputs, "read": self._read_input_hashes(), "runs": [*runs, attempt]}
        record["dependencies"] = hash_step_inputs(self.get_dependencies())
        self._write_record(record)
        start_seconds = get_cpu_seconds()
        try:
            record["facts"] = self.write_outputs(self.directory) or {}
            record["outputs"] = self._hash_outputs()
        finally:
            attempt["hardware"] = describe_hardware()  # now includes the GPU, if one was used
            attempt["cpu_seconds"] = round(get_cpu_seconds() - start_seconds, 1)
            self._write_record(record)

    def _is_outdated(self) -> bool:
        """Return whether the hash of `get_dependencies()` differs from the recorded one.

        The result is False until all `preceding_steps` have finished, because the dependencies include their results.
        """
        recorded_hash = self.record.get("dependencies")
        if recorded_hash is None or not all("facts" in step.record for step in self.preceding_steps):
            return False
        return bool(recorded_hash != hash_step_inputs(self.get_dependencies()))

    def _rename_modified_outputs(self, recorded_hashes: Mapping[str, str], suffix: str) -> None:
        """Append `suffix` to each output that differs from `recorded_hashes`, as the user may have edited it."""
        for name, actual_hash in self._hash_outputs().items():
            if actual_hash and actual_hash != recorded_hashes.get(name, actual_hash):
                backup_path = (self.directory / name).rename(self.directory / f"{name}{suffix}")
                logger.info(f"{name} has changed and will be regenerated; moved the modified copy to {backup_path}")

    def _read_input_hashes(self) -> list[object]:
        return [step.record.get("outputs") for step in self.input_steps]

    def _hash_outputs(self) -> dict[str, str | None]:
        paths = (self.directory / name for name in self.outputs)
        return {path.name: hash_output(path) if path.exists() else None for path in paths}

    def _write_record(self, record: dict[str, Any]) -> None:
        write_text(self.directory / STEP_RECORD_FILE, json.dumps(record, indent=1) + "\n")


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and its terminated children."""
    return sum(os.times()[:4])
