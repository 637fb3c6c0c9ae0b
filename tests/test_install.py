"""The package as users get it: built from a copy of the checkout, and run away from it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import ROOT

FOLDERS = {"core": ""} | {f: f"{f}/" for f in ("callbacks", "loggers", "analysis", "adapters")}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def test_the_wheel_has_every_source_file_under_one_import_name(wheel):
    expected = {"steptally/py.typed"}
    for folder, prefix in FOLDERS.items():
        paths = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".py", ".js", ".css")]
        expected |= {f"steptally/{prefix}{p.relative_to(ROOT / folder).as_posix()}" for p in paths}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_runs_the_readme_snippets(kind, source, wheel, tmp_path):
    target = tmp_path / "site"
    what = wheel if kind == "wheel" else f"git+{source.as_uri()}"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    run(*pip, "--target", target, what)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(snippets) == 3
    for snippet in snippets:
        script = f"{snippet}\nimport steptally\nprint(steptally.__file__)"
        (tmp_path / "train.py").write_text(script)
        printed = run(sys.executable, "train.py", env={**os.environ, "PYTHONPATH": str(target)})
        assert str(target / "steptally") in printed
        assert "steptally: 60 steps, ending at epoch 1.2" in printed
    command = [target / "bin" / "steptally", "nsight", "--help"]
    assert "--run" in run(*command, env={**os.environ, "PYTHONPATH": str(target)})
