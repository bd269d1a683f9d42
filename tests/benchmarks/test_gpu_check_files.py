"""`make gpu-check` keeps what the user put in its folder."""

import pytest

from benchmarks import gpu_check
from dflash_plugin.outputs.errors import OutputError

MACHINE = {"GPU": "none"}
PARTS = [gpu_check.Part("platform", "Platform", ["platform"])]


@pytest.mark.parametrize("name", ["report.md", "later.json"])
def test_an_edit_or_an_added_file_is_refused_before_any_part_runs(name, tmp_path):
    assert gpu_check.check(PARTS, tmp_path, MACHINE)
    (tmp_path / name).write_text("mine")
    more = [PARTS[0]._replace(name=part) for part in ("sooner", "later")]
    with pytest.raises(OutputError, match=name):
        gpu_check.check(more, tmp_path, MACHINE)
    assert (tmp_path / name).read_text() == "mine" and not (tmp_path / "sooner.log").exists()


def test_no_log_is_replaced(tmp_path):
    gpu_check.check([], tmp_path, MACHINE)
    (tmp_path / "platform.log").write_text("mine")
    assert gpu_check.check(PARTS, tmp_path, MACHINE) and gpu_check.check(PARTS, tmp_path, MACHINE)
    assert (tmp_path / "platform.log").read_text() == "mine"
