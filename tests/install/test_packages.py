import tomllib

from tests.commands import ROOT


def test_a_wheel_gets_every_folder_of_the_source():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("bench/**/*.py")}
    assert folders - set(listed) == set()
