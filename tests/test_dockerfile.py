"""The Dockerfile's commands, in an environment that holds only vLLM. No image is built."""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from dflash_plugin.porting.changes import recorded_versions

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")


def test_it_only_adds_to_the_newest_tested_image():
    assert re.findall(r"^([A-Z]+) ", DOCKERFILE, re.MULTILINE) == ["ARG", "FROM", "RUN", "RUN"]
    assert f"ARG VLLM_VERSION={recorded_versions()[-1]}\n" in DOCKERFILE


def copy_context(folder):
    folder.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)


@pytest.mark.newer_only
def test_its_commands_install_the_plugin_and_change_no_other_package(tmp_path):
    image, context = tmp_path / "image", tmp_path / "context"
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}

    def run(command):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=variables, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    variables["PATH"] = os.pathsep.join([str(image / "bin"), str(tmp_path), os.defpath])
    (tmp_path / "uv").symlink_to(ROOT / ".venv" / "bin" / "uv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", image], check=True)
    run(f"uv pip install --python image/bin/python vllm=={metadata.version('vllm')}")
    before = set(run("uv pip list --python image/bin/python --format freeze").split())
    copy_context(context)
    try:
        for command in re.findall(r"^RUN (?:--mount=\S+)?(.*)", DOCKERFILE, re.MULTILINE):
            # The image's Python is its system's, and ours is in a folder.
            said = run(command.replace("/src", str(context)).replace(" --system", ""))
        assert "vLLM will load dflash." in said
        shutil.rmtree(context)
        after = set(run("uv pip list --python image/bin/python --format freeze").split())
        assert before < after
        versions = dict(line.lower().split("==") for line in after)
        for needed in map(Requirement, metadata.requires("dflash-plugin")):
            assert needed.marker or versions[needed.name] in needed.specifier
        run("dflash-plugin recipe cpu > serve.sh")
        assert str(image) in run("bash serve.sh --dry-run")  # It names the bundled draft.
    finally:
        shutil.rmtree(image)
