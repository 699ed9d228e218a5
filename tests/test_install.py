"""The install files agree with each other. .ci/run builds and runs the packages."""

import tomllib

import yaml
from helpers import ROOT
from packaging.specifiers import SpecifierSet

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def test_cpu_environment_matches_project_versions():
    *conda, pip = yaml.safe_load((ROOT / "cpu/environment.yml").read_text("utf-8"))["dependencies"]
    specs = {name: spec for name, *spec in map(str.split, conda)}
    assert specs["python"][0].startswith(PYPROJECT["project"]["requires-python"])
    assert PYTHON_VERSION in SpecifierSet(specs["python"][0])
    # pip would replace a version that it does not accept with a CUDA build.
    for conda_name, pip_name in (("pytorch", "torch"), ("torchvision", "torchvision")):
        version, build = specs[conda_name]
        assert pip_name + version in PYPROJECT["project"]["dependencies"]
        assert build.startswith("cpu")
    assert pip == {"pip": ["."]}


def test_dockerfile_uses_pinned_python():
    assert f"FROM python:{PYTHON_VERSION}-slim" in (ROOT / "Dockerfile").read_text()


def test_dev_group_has_every_extra():
    extras = ",".join(sorted(PYPROJECT["project"]["optional-dependencies"]))
    assert f"salnet[{extras}]" in PYPROJECT["dependency-groups"]["dev"]
