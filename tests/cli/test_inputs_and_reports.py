import json

import pytest

from dflash_plugin.cli import main
from dflash_plugin.cli.check import first_departure
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.report import Report
from dflash_plugin.outputs.errors import OutputError
from harness.pairs import tiny_pair


def test_bad_options_fail_before_any_server_starts(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "a", "b", "--add", 'x={"speculator_options": {"lookups": true}}'])
    assert "Did you mean 'lookup'" in capsys.readouterr().err


def test_a_report_keeps_names_as_text_and_never_overwrites(tmp_path):
    report, name = Report(tmp_path, "target"), "a|<b>$\\oops$"
    for system, speed in (("plain", 50), (name, 90), (name, 110)):
        figures = {
            "tokens_per_second": speed,
            "first_token_ms": 1,
            "per_token_ms": 1,
            "tokens_per_step": 1,
        }
        report.add(system, {"method": system}, "vllm serve", 1, 0.0, figures)
    report.finish()
    assert r"| a\|\<b\>\$\\oops\$ | 100.0 ± 10.0 | 2.00x |" in (tmp_path / "bench.md").read_text()
    assert report.best() == (name, {"method": name})
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(CommandError, match="holds results already"):
        Report(tmp_path, "target")


@pytest.mark.parametrize("name", ["bench.md", "bench.png"])
def test_bench_leaves_a_users_file_untouched(name, tmp_path, capsys):
    pair = tiny_pair("dense")
    (tmp_path / name).write_text("mine")
    assert main(["bench", str(pair.target), str(pair.draft), "--result-dir", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert name in printed.err and "--result-dir" in printed.err and not printed.out
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_report_keeps_hidden_files_and_an_edit_made_during_the_run(tmp_path):
    (tmp_path / ".bench.md").write_text("mine")
    report = Report(tmp_path, "target")
    names = ("tokens_per_second", "first_token_ms", "per_token_ms", "tokens_per_step")
    run = ("plain", None, "vllm serve", 1, 0.0, dict.fromkeys(names, 1))
    report.add(*run)
    (tmp_path / "bench.md").write_text("mine")
    with pytest.raises(OutputError, match=r"bench\.md"):
        report.add(*run)
    assert (tmp_path / "bench.md").read_text() == (tmp_path / ".bench.md").read_text() == "mine"
    assert len(json.loads((tmp_path / "bench.json").read_text())["runs"]) == 2


def test_a_departures_position_and_margin():
    def step(token, **others):
        top = [{"token": t, "logprob": p} for t, p in {token: -0.5, **others}.items()]
        return {"token": token, "bytes": list(token.encode()), "logprob": -0.5, "top_logprobs": top}

    plain = [step("a"), step("b", c=-0.625, d=-4.5)]
    assert first_departure(plain, plain) is None
    assert first_departure(plain, [step("a"), step("c")]) == (1, "'b'", "'c'", 0.125)
    assert first_departure(plain, [step("a"), step("z")]).margin == 4
    assert first_departure(plain, plain[:1]) == (1, "'b'", "the end", float("inf"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give a TARGET to serve, or the --base-url"),
        (["--base-url", "localhost:8000"], "Give one such as http://localhost:8000"),
        (["--base-url", "http://me:secret@127.0.0.1"], "Put a key in VLLM_API_KEY"),
        (["--base-url", "http://127.0.0.1", "--serve-args=-tp 2"], "Leave out --serve-args"),
    ],
)
def test_a_base_url_is_checked_before_anything_is_sent(flags, message, capsys):
    assert main(["bench", *flags]) == 2
    assert message in capsys.readouterr().err
