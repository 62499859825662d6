"""The Makefile's interpreter selection. PATH contains only stubs, so nothing is installed or downloaded."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXPECTED_VERSION = (ROOT / ".python-version").read_text().strip()
# Reports its version, creates an environment that is a copy of itself, and logs each pip call.
INTERPRETER_STUB = """#!/bin/sh
case "$*" in
    *version_info*) echo {version} ;;
    *"-m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && touch "$4/pyvenv.cfg" ;;
    *"-m pip"*) echo {version} >> pip.log ;;
esac
"""
INACTIVE_PYENV_SHIM = "#!/bin/sh\necho 'pyenv: command not found' >&2\nexit 127\n"


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_interpreter(path, version):
    write_executable(path, INTERPRETER_STUB.format(version=version))


@pytest.fixture
def checkout(tmp_path):
    """A directory with the build files, a default interpreter of the wrong version, and a failing pyenv shim."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    write_interpreter(tmp_path / "bin/python3", "3.99")
    write_executable(tmp_path / f"shims/python{EXPECTED_VERSION}", INACTIVE_PYENV_SHIM)
    for name in ("bash", "cat", "cp", "dirname", "mkdir", "rm", "test", "touch"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def run_command(checkout, *command):
    environment = {"PATH": f"{checkout / 'shims'}:{checkout / 'bin'}"}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def run_make_install(checkout, *make_variables):
    return run_command(checkout, shutil.which("make"), ".venv/installed", *make_variables)


def read_installed_versions(checkout):
    return (checkout / "pip.log").read_text().split()


def write_stale_environment(checkout):
    write_interpreter(checkout / ".venv/bin/python", "3.11")
    for name in ("pyvenv.cfg", "created", "installed"):
        (checkout / ".venv" / name).touch()


def test_make_skips_failing_shim_and_installs_once(checkout):
    write_interpreter(checkout / f"bin/python{EXPECTED_VERSION}", EXPECTED_VERSION)
    assert [run_make_install(checkout).returncode for _ in range(2)] == [0, 0]
    assert read_installed_versions(checkout) == [EXPECTED_VERSION]


def test_make_replaces_environment_of_other_version(checkout):
    write_stale_environment(checkout)
    write_interpreter(checkout / "bin/python", EXPECTED_VERSION)
    assert "Replacing .venv" in run_make_install(checkout).stderr
    assert read_installed_versions(checkout) == [EXPECTED_VERSION]


def test_make_reports_missing_interpreter_and_preserves_environment(checkout):
    write_stale_environment(checkout)
    result = run_make_install(checkout)
    message, _make_error = result.stderr.splitlines()
    assert result.returncode != 0
    assert f"uv python install {EXPECTED_VERSION}" in message
    assert (checkout / ".venv/installed").exists()


def test_make_validates_and_uses_python_variable(checkout):
    assert f"PYTHON=python3 is not Python {EXPECTED_VERSION}" in run_make_install(checkout, "PYTHON=python3").stderr
    write_interpreter(checkout / "not on path/python", EXPECTED_VERSION)
    assert run_make_install(checkout, "PYTHON=not on path/python").returncode == 0
    assert read_installed_versions(checkout) == [EXPECTED_VERSION]


def test_create_environment_preserves_environment_of_other_version(checkout):
    write_stale_environment(checkout)
    write_interpreter(checkout / "bin/python3.12", "3.12")
    result = run_command(checkout, "scripts/create-environment", ".venv", "3.12")
    assert result.returncode == 1
    assert "move or delete it" in result.stderr
    assert (checkout / ".venv/installed").exists()


def test_create_environment_installs_missing_interpreter_from_conda_forge(checkout):
    write_executable(checkout / "bin/micromamba", '#!/bin/sh\necho "$@"\n')
    result = run_command(checkout, "scripts/create-environment", "oracle", "3.11")
    assert result.stdout.endswith(f"--channel conda-forge --prefix {checkout}/oracle python=3.11 pip\n")
