"""fedgap as users install it. Its dependencies are borrowed from this environment, so nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from fedgap.data.synthetic import write_head_ct

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]

pytestmark = pytest.mark.slow


def call(*command, **options):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def wheel(source):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    for step in ("init", "add --all", "-c user.name=test -c user.email=test@localhost commit --message=test"):
        call("git", *step.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "engine"), [(wheel, "nvflare"), (git_url, "inline")])
def test_an_installed_copy_runs_the_demo_outside_the_checkout(tmp_path, package, engine):
    source, home, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    venv.create(home, symlinks=True)
    packages = next(home.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(home / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", package(source))
    shutil.rmtree(source)
    work.mkdir()
    if engine == "nvflare":  # The demo's own data takes a minute, and the other case has it.
        write_head_ct(work / "fedgap-demo/data", patients=90, slices=2, subtypes=False)

    options = {"cwd": work, "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}}
    imported = call(home / "bin/python", "-c", "import fedgap; print(fedgap.__file__)", **options)
    assert Path(imported.strip()).is_relative_to(packages)
    brief = ["--set", "seeds=0", "--set", "training.epochs=1", "--set", f"arms.fedavg.engine={engine}"]
    found = json.loads(call(home / "bin/fedgap", "demo", "--json", *brief, **options))
    assert (found["complete"], found["data"]["synthetic"], found["arms"]["fedavg"]["engine"]) == (True, True, engine)
    assert "Synthetic data" in (work / "fedgap-demo/report.html").read_text()
    assert (work / "mlflow.db").exists()

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if "__pycache__" not in path.parts}

    assert files(packages / "fedgap") == files(ROOT / "src/fedgap")
    assert (packages / "fedgap/py.typed").exists()
