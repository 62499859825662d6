"""The installed wheel, its commands and the scripts in tools/."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from faceverify.commands import list_command_names

ROOT = Path(__file__).parent.parent
COMMANDS = list_command_names()


def test_tools_directory_has_one_script_per_command():
    assert sorted(path.stem for path in ROOT.glob("tools/*.py")) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_tool_script_runs_matching_command(command):
    result = subprocess.run([sys.executable, ROOT / f"tools/{command}.py", "--help"], capture_output=True, text=True)
    assert result.stdout.startswith(f"usage: faceverify {command} ")


def test_installed_wheel_has_all_files_and_commands(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "python", source / "python", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    files = {path.relative_to(source / "python") for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    assert {file for file in files if not (target / file).is_file()} == set()
    for command in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]:
        environment = os.environ | {"PYTHONPATH": str(target)}
        result = subprocess.run([target / "bin" / command, "--help"], env=environment, capture_output=True, text=True)
        assert result.stdout.startswith(f"usage: {command}")


def test_documentation_links_resolve():
    pages = [
        *ROOT.glob("*.md"),
        *(page for name in ("docs", "docker", "results") for page in (ROOT / name).rglob("*.md")),
    ]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
