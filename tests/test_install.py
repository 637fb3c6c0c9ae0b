"""The package as users get it: built from a copy of the checkout, and run away from it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from support import ROOT
from support.fork_server import run_python

pytestmark = pytest.mark.slow

FOLDERS = {"core": ""} | {f: f"{f}/" for f in ("callbacks", "loggers", "analysis", "adapters")}
#: For each extra: the page that has its first snippet, and the steps that the snippet trains.
EXTRAS = {
    "lightning": ("README.md", 60),
    "torch": ("README.md", 60),
    "jax": ("README.md", 60),
    "transformers": ("docs/guides/torch.md", 12),
}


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
        done = run_python("train.py", env={"PYTHONPATH": str(target)})
        assert done.returncode == 0, done.stdout + done.stderr
        assert str(target / "steptally") in done.stdout
        assert "steptally: 60 steps, ending at epoch 1.2" in done.stdout
    command = [target / "bin" / "steptally", "nsight", "--help"]
    assert "--run" in run(*command, env={**os.environ, "PYTHONPATH": str(target)})


def brought_by(distribution, extra, found):
    """Add the name of each installed distribution that this one requires, however indirectly."""
    for wanted in map(Requirement, distribution.requires or ()):
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            is_own = wanted.name == distribution.name
            other = distribution if is_own else metadata.distribution(wanted.name)
            for its_extra in ("", *wanted.extras):
                if (other.name, its_extra) not in found:
                    found.add((other.name, its_extra))
                    brought_by(other, its_extra, found)
    return found


def python_with_only(extra, wheel, site):
    """A command that sees the wheel, what the extra requires, and no other package."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    (ours,) = metadata.distributions(path=[str(site)])
    for name in {name for name, _ in brought_by(ours, extra, set())} - {ours.name}:
        other = metadata.distribution(name)
        for top in {file.parts[0] for file in other.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(other.locate_file(top))
    return ["env", f"PYTHONPATH={site}", sys.executable, "-S"]


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_alone_trains_and_a_bare_install_reports(extra, wheel, tmp_path):
    page, steps = EXTRAS[extra]
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    snippet = next(s for s in snippets if f"from steptally.adapters.{extra} import" in s)
    strict = "import steptally, warnings; warnings.simplefilter('error', steptally.TallyWarning)"
    (tmp_path / "train.py").write_text(f"{strict}\n{snippet}")
    printed = run(*python_with_only(extra, wheel, tmp_path / "site"), "train.py")
    assert f"steptally: {steps} steps, ending at epoch 1.2" in printed
    assert "MFU" in printed and "failed" not in printed

    folder = re.search(r"record: (\S+)", printed)[1]
    report = [*python_with_only("", wheel, tmp_path / "bare"), "-m", "steptally.analysis", "report"]
    assert f"{steps} steps" in run(*report, folder)
    run(*report, folder, "--html", "report.html")
    assert "</html>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_adapter_without_its_framework_names_the_extra(extra, wheel, tmp_path):
    python = python_with_only("", wheel, tmp_path / "bare")
    code = f"import steptally.adapters.{extra}"
    error = subprocess.run([*python, "-c", code], capture_output=True, text=True).stderr
    last_line = error.splitlines()[-1]
    assert f"steptally.adapters.{extra} needs {extra}" in last_line
    assert f'pip install ".[{extra}]"' in last_line
