"""Parsing an example, and running it in this process and working directory."""

import os
import re
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from caffe import cli as caffe_cli
from caffe.formats.upgrade import read_solver
from faceverify import cli
from manual.overrides import EXTRA_ARGUMENTS, MAX_TRAINING_VALUES, find_pattern
from manual.pages import ROOT

ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def parse_example(example):
    """Fail if `example` has invalid arguments or syntax, or names a missing script or make target."""
    argv = list(example.argv)
    if argv[:1] == ["torchrun"]:
        argv = argv[argv.index("-m") + 1 :]
    match argv:
        case []:
            compile(example.text, "example", "exec")
        case ["faceverify", *arguments]:
            cli.build_parser().parse_args(arguments)
        case ["caffe", *arguments]:
            args = caffe_cli.build_parser().parse_flags(arguments)
            assert all(getattr(args, flag) for flag in caffe_cli.REQUIRED_FLAGS[args.command])
        case ["python", script, *_] | [script, *_] if "/" in script:
            assert (ROOT / script).is_file(), f"{script} does not exist"
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M)


def run_example(example, namespace, monkeypatch):
    """Run `example`, with `namespace` as the globals of a Python block and the working directory as `~`."""
    argv = [re.sub(r"(^|=)~/", lambda match: f"{match[1]}{Path.cwd()}/", argument) for argument in example.argv]
    argv += EXTRA_ARGUMENTS.get(find_pattern(example, EXTRA_ARGUMENTS), "").split()
    monkeypatch.setattr(sys, "argv", argv)
    match argv:
        case []:
            exec(example.text, namespace)
        case ["export", assignment]:
            monkeypatch.setenv(*assignment.split("=", 1))
        case ["caffe" | "faceverify", "train", *flags]:
            solver_index = [flag.lstrip("-") for flag in flags].index("solver") + 1
            with shorten_training(Path(flags[solver_index])):
                call_entry_point(argv)
        case [program, *_]:
            assert program in ENTRY_POINTS, f"{program} is neither an entry point nor in tests/manual/overrides.py"
            call_entry_point(argv)


def call_entry_point(argv):
    try:
        resolve_name(ENTRY_POINTS[argv[0]])()
    except SystemExit as error:
        is_non_match = argv[:2] in (["faceverify", "verify"], ["faceverify", "identify"]) and error.code == 1
        if error.code and not is_non_match:
            raise AssertionError(f"{argv[0]} exited with {error.code}") from None


@contextmanager
def shorten_training(solver_path):
    """Apply `MAX_TRAINING_VALUES` in the block, then link the last snapshot to every name that a full run writes."""
    solver = read_solver(solver_path)
    original_texts = {path: path.read_text() for path in (solver_path, Path(solver.net))}
    field = re.compile(rf"\b({'|'.join(MAX_TRAINING_VALUES)}): (\d+)")
    for path, text in original_texts.items():
        path.write_text(field.sub(lambda m: f"{m[1]}: {min(int(m[2]), MAX_TRAINING_VALUES[m[1]])}", text))
    yield
    last_iteration = read_solver(solver_path).max_iter
    for path, text in original_texts.items():
        path.write_text(text)
    for iteration in (*range(0, solver.max_iter, solver.snapshot or solver.max_iter)[1:], solver.max_iter):
        for suffix in ("caffemodel", "solverstate"):
            path = Path(f"{solver.snapshot_prefix}_iter_{iteration}.{suffix}")
            if not path.exists():
                os.link(f"{solver.snapshot_prefix}_iter_{last_iteration}.{suffix}", path)
