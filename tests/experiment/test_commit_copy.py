"""However a package of the repository is reached, a launch at a commit runs that commit's code."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from bench.experiment.checkouts import Repository
from bench.experiment.commit_copy import variables_for
from tests.commands import ROOT
from tests.experiment.test_checkouts import commit, git

pytestmark = pytest.mark.slow
SETUP = """import setuptools
setuptools.setup(
    name="nets", packages=["nets", "org.layers"], py_modules=["lone"], package_dir={
        "nets": "nets", "org.layers": "org/layers"
    }
)"""
MODULES = {
    "nets.model": "libs/nets/model.py",
    "org.layers.norm": "libs/org/layers/norm.py",
    "lone": "libs/lone.py",
}
PRINT_ALL = "".join(f"import {name}; print({name}.VERSION)\n" for name in MODULES)


class Project:
    """Two commits, and a checkout with further changes and with its environment inside it."""

    def __init__(self, folder):
        self.root, self.scratch = folder / "repo", folder / "scratch"
        self.root.mkdir(), self.scratch.mkdir()
        git(self.root, "init", "-q")
        fixed = ["libs/nets/__init__.py", "libs/org/layers/__init__.py", "libs/nets/removed.py"]
        fixed = dict.fromkeys(fixed, "") | {".gitignore": ".venv\n", "libs/setup.py": SETUP}
        self.old = commit(self.root, fixed | self._version("old"))
        (self.root / "libs/nets/removed.py").unlink()
        self.new = commit(self.root, self._version("new") | {"libs/added.py": ""})
        for name, text in self._version("unsaved").items():
            (self.root / name).write_text(text)
        venv.create(self.root / ".venv", symlinks=True)
        (self.site,) = self.root.glob(".venv/lib/*/site-packages")
        self.libs = self.root / "libs"

    def _version(self, version):
        files = [*MODULES.values(), "tools/datasets/__init__.py", "tools/six.py"]
        return dict.fromkeys(files, f"VERSION = {version!r}")

    def run(self, code, revision):
        repository = Repository(self.root)
        with repository.checkout(revision) as copy:
            env = os.environ | variables_for(repository, copy, (self.old, self.new))
            env["PYTHONPATH"] = f"{ROOT}/bench/observer/startup:{env['PYTHONPATH']}"
            env["BENCH_OBSERVER"] = str(self.scratch)
            command = [self.root / ".venv/bin/python", "-c", code]
            return subprocess.run(command, env=env, cwd=copy, capture_output=True, text=True)

    def prints(self, code, revision):
        done = self.run(code, revision)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    def install(self, call):
        """With the real setuptools, and without the seconds that pip takes."""
        code = f"from setuptools import build_meta; print(build_meta.{call})"
        built = subprocess.check_output([sys.executable, "-c", code], cwd=self.libs, text=True)
        zipfile.ZipFile(self.libs / "dist" / built.split()[-1]).extractall(self.site)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return Project(tmp_path)


@pytest.mark.parametrize(
    "way", ["pth", "finder", "links", "wheel", "PYTHONPATH", "sys.path", "symlink", "build folder"]
)
def test_each_commit_runs_its_own_modules(project, way, monkeypatch):
    first = ""
    if way == "pth":
        (project.site / "nets.pth").write_text(str(project.libs))
    elif way == "finder":
        project.install("build_editable('dist')")
        assert any(project.site.glob("__editable__*finder.py"))
    elif way == "links":
        project.install("build_editable('dist', {'editable_mode': 'strict'})")
    elif way == "wheel":
        project.install("build_wheel('dist')")
    elif way == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(project.libs))
    elif way == "sys.path":
        first = f"import sys; sys.path.insert(0, '{project.root}/tools/../libs')\n"
    elif way == "symlink":
        for name in ("nets", "org", "lone.py"):
            (project.site / name).symlink_to(project.libs / name)
    else:
        monkeypatch.setenv("PYTHONPATH", str(shutil.copytree(project.libs, project.root / "build")))
    assert project.prints(f"{first}{PRINT_ALL}import nets.removed", project.old) == ["old"] * 3
    assert project.prints(first + PRINT_ALL, project.new) == ["new"] * 3


def test_a_module_from_a_later_commit_is_not_found_and_an_untracked_one_is(project):
    (project.site / "nets.pth").write_text(str(project.libs))
    (project.libs / "my_settings.py").write_text("print('mine')")
    assert "No module named 'added'" in project.run("import added", project.old).stderr
    assert project.prints("import added, my_settings", project.new) == ["mine"]


def test_a_library_that_only_shares_a_name_with_the_repositorys_code_is_left_alone(project):
    (project.site / "datasets").mkdir()
    for name in ("datasets/__init__.py", "datasets/load.py", "datasets/arrow.py", "six.py"):
        (project.site / name).write_text("print('library')")
    assert project.prints("import datasets, six", project.old) == ["library"] * 2


@pytest.mark.parametrize(
    "code",
    [
        "import runpy; runpy.run_path('FILE')",
        "import pathlib; exec(pathlib.Path('FILE').read_text())",
        "from importlib.machinery import *; SourceFileLoader('x', 'FILE').load_module()",
        "import os, sys; os.execv(sys.executable, [sys.executable, 'FILE'])",
    ],
)
def test_a_file_of_the_checkout_that_is_run_by_its_path_is_refused(project, code):
    file = project.libs / "lone.py"
    assert project.run(code.replace("FILE", str(file)), project.old).returncode
    assert f"it runs {file}," in (project.scratch / "refusal").read_text()
