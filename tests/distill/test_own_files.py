"""`distill` and `convert` replace only what they wrote, and resume only their own work."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_plugin.checkpoint.stored import read_safetensors
from dflash_plugin.cli import main
from dflash_plugin.distill import checksums, run
from dflash_plugin.outputs.ownership import RECORD
from harness.pairs import tiny_pair

RELEASED = Path(__file__).with_name("b09feeb")  # Written by that commit, with these flags.
FLAGS = "--output-len 8 --anchors 8 --save-every 0 --steps 4 --kind dflash"
PROMPTS = "abc\nbcd\ncde\nfgh\nabd\nMNk\n"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_pair("dense").target, "m")
    shutil.copytree(tiny_pair("dense").draft, "start")
    Path("p.txt").write_text(PROMPTS)


def distill(more, target="m"):
    flags = FLAGS.removesuffix("--kind dflash") if "--init" in more else FLAGS
    return main(f"distill {target} --dataset-path p.txt {flags} {more}".split())


def convert(arguments):
    return main(["convert", *arguments.split()])


def everything():
    def content(path):
        if path.is_symlink():
            return path.readlink()
        return path.read_bytes() if path.is_file() else "a folder"

    return {path: content(path) for path in Path().rglob("*")}


@pytest.fixture
def refused(capsys):
    """Holds that a command fails before it answers or trains, and changes nothing."""

    def check(command, arguments, message, **more):
        before = everything()
        capsys.readouterr()
        assert command(arguments, **more) == 1
        printed = capsys.readouterr().err
        assert message in printed and "Answering" not in printed and "Training" not in printed
        assert everything() == before

    return check


@pytest.fixture
def interrupt(monkeypatch):
    """Runs `distill` up to its last checkpoint."""

    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    def start(arguments):
        with monkeypatch.context() as patch:
            patch.setattr(run._Run, "_write", press_ctrl_c)
            assert distill(arguments) == 130

    return start


def change_weights(folder, change=lambda tensor: tensor.mul_(1.01), part="layers.1.mlp.up_proj"):
    tensors = load_file(f"{folder}/model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if part in name:
            change(tensor)
    save_file(tensors, f"{folder}/model.safetensors", metadata={"format": "pt"})


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_a_model_is_never_replaced(refused):
    os.rename("m/chat_template.jinja", "m/notes.md")
    Path("m/runs.json").mkdir()
    Path("link").symlink_to("m")
    for out in ("m", "link"):
        refused(distill, f"--out {out} --overwrite", "which this command reads")
        refused(convert, f"start {out} --overwrite", "m is not as dflash-plugin wrote it")
    refused(convert, "start p.txt --overwrite", "p.txt is a file")
    refused(distill, "--out p.txt/d --work-dir w", "p.txt is not a folder")


def test_an_input_is_never_replaced_even_if_we_wrote_it(refused):
    assert distill("--out d") == 0
    Path("linked").mkdir()
    for name in ("config.json", "model.safetensors"):
        Path("linked", name).symlink_to(f"../d/{name}")
    for given in ("d", "d/config.json", "linked"):
        refused(distill, f"--init {given} --out d --overwrite", "which this command reads")
        refused(convert, f"{given} d --overwrite", "which this command reads")
    refused(distill, "--dataset-path d/README.md --out d --overwrite", "would replace d/README.md")
    refused(distill, "--out new --work-dir m", "would change m")
    Path("data").mkdir()
    Path("data/p.txt").write_text(PROMPTS)
    refused(distill, "--out new --dataset-path data --work-dir data", "would change data")


def test_a_draft_may_lie_in_its_targets_folder():
    for _ in range(2):
        assert distill("--out m/draft --work-dir m/work --overwrite") == 0


CHANGES = {
    "notes.md": lambda: Path("d/notes.md").write_text("mine"),
    "runs.json": lambda: Path("d/runs.json").mkdir(),
    "README.md": lambda: edit("d/README.md", "## Training", "Mine.\n\n## Training"),
    "config.json": lambda: edit("d/config.json", '"block_size": 8', '"block_size": 4'),
    "model.safetensors": lambda: change_weights("d"),
    "mask_embedding.pt": lambda: Path("d/mask_embedding.pt").symlink_to("../p.txt"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_draft_that_the_user_changed_is_kept(name, refused):
    assert distill("--out d") == 0
    CHANGES[name]()
    refused(distill, "--out d --overwrite", f"d/{name} is not as dflash-plugin wrote it")
    refused(convert, "start d --overwrite", f"d/{name} is not as dflash-plugin wrote it")


def test_a_file_that_is_added_during_training_is_kept(monkeypatch, capsys):
    assert convert("start d") == 0
    train = run.train

    def train_and_add(*arguments):
        Path("d/notes.md").write_text("mine")
        return train(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(run, "train", train_and_add)
        assert distill("--out d --overwrite") == 1
    os.rename("d/notes.md", "notes.md")
    assert distill("--out d --overwrite") == 0
    assert "Resuming after step 4" in capsys.readouterr().out


def test_a_copy_of_our_draft_is_replaced_through_a_link():
    assert distill("--out d") == 0
    shutil.copytree("d", "copy", copy_function=shutil.copyfile)
    os.utime("copy/config.json", (0, 0))
    Path("link").symlink_to("copy")
    assert convert("start link --overwrite") == 0
    assert Path("link").is_symlink() and not Path("copy/README.md").exists()


def test_a_data_set_in_the_work_folder_is_untouched(refused):
    Path("data").mkdir()
    prompts = json.dumps(PROMPTS.split())
    Path("data/training.json").write_text(prompts)
    refused(distill, "--out d --dataset-path data/training.json --work-dir data", "training.json")
    os.rename("data/training.json", "data/prompts.json")
    assert distill("--out d --dataset-path data/prompts.json --work-dir data") == 0
    assert Path("data/prompts.json").read_text() == prompts


USERS_FILES = {
    "answers.json": lambda path: path.write_text('{"version": 1, "answers": []}'),
    "training.json": lambda path: path.symlink_to("nowhere"),
    "training.pt": lambda path: torch.save({"weights": torch.ones(1)}, path),
    "card.txt": lambda path: path.write_text("mine"),
    "answers-000001.safetensors": lambda path: save_file({"a": torch.ones(1)}, path),
    "card.txt.distill-partial": lambda path: path.symlink_to("../p.txt"),
}


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_with_one_of_our_names_is_untouched(name, refused):
    Path("d.work").mkdir()
    USERS_FILES[name](Path("d.work", name))
    for arguments in ("--out d", "--out other --work-dir d.work"):
        refused(distill, arguments, f"d.work/{name} is not as dflash-plugin wrote it")


def test_files_with_names_like_ours_are_untouched():
    for name in ("d.work/answers-old.safetensors", "d.work/a.distill-partial", ".d.partial/new/a"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")
    Path("empty.work").mkdir()
    before = everything()
    assert distill("--out d") == distill("--out empty") == convert("start d --overwrite") == 0
    assert before.items() <= everything().items()


STALE = {
    "the target's weights": lambda: change_weights("m"),
    "the target's config": lambda: edit("m/config.json", "1e-06", "1e-05"),
    "the target's stop tokens": lambda: edit(
        "m/generation_config.json", '"eos_token_id": 2', '"eos_token_id": 3'
    ),
    "the target's tokenizer": lambda: edit("m/tokenizer.json", '"z":', '"zz":'),
    "the target's chat template": lambda: edit("m/chat_template.jinja", "{% for", "a{% for"),
    "other prompts": lambda: edit("p.txt", "abc", "abe"),
    "the --init draft": lambda: change_weights("start", part="fc"),
}


@pytest.mark.parametrize("cause", STALE)
def test_work_from_before_a_change_is_refused_with_its_cause(cause, interrupt, refused):
    arguments = "--init start --out d --work-dir w"
    interrupt(arguments)
    STALE[cause]()
    refused(distill, arguments, cause)


def test_kept_answers_are_refused_after_a_fine_tune_of_the_target(refused):
    assert distill("--out d --work-dir w") == 0
    change_weights("m")
    refused(distill, "--out e --work-dir w", "a change to the target's weights")


def test_copied_and_touched_inputs_resume(interrupt, capsys):
    interrupt("--init start --out d --work-dir w")
    for name in ("m", "start", "w"):
        shutil.copytree(name, f"{name}2", copy_function=shutil.copyfile)
    for path in everything():
        os.utime(path, (0, 0))
    assert distill("--init start2 --out d --work-dir w2", target="m2") == 0
    assert "Resuming after step 4" in capsys.readouterr().out


def test_the_checksum_of_100_gb_is_quick_and_sees_each_tensor():
    size, count = 250_000_000, 400
    spans = {str(i): {"data_offsets": [i * size, (i + 1) * size]} for i in range(count)}
    header, path = json.dumps(spans).encode(), Path("sparse.safetensors")
    with path.open("wb", buffering=0) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size * count)
        started = time.process_time()
        before = checksums.of_weights([path])
        assert time.process_time() - started < 10
        file.seek(123 * size, os.SEEK_CUR)
        file.write(b"1")
    assert checksums.of_weights([path]) != before
    path.unlink()


def test_a_draft_of_b09feeb_opens_and_is_never_replaced(refused):
    assert distill("--out d") == 0
    Path("d", RECORD).unlink()
    shutil.copyfile(RELEASED / "config.json", "d/config.json")
    assert read_safetensors("d").spec.block_size == 8
    assert convert("d converted") == distill("--init d --out tuned") == 0
    refused(distill, "--out d --overwrite", "d is not as dflash-plugin wrote it")
    refused(convert, "start d --overwrite", "d is not as dflash-plugin wrote it")


def test_a_work_folder_of_b09feeb_resumes_unless_the_target_changed(interrupt, refused, capsys):
    interrupt("--out d")
    for name in ("answers.json", "training.json"):
        shutil.copyfile(RELEASED / name, f"d.work/{name}")
    edit("d.work/answers.json", "TARGET", str(Path("m").resolve()))
    change_weights("m", lambda tensor: tensor.neg_(), part="o_proj")
    refused(distill, "--out d", "a change to the target's weights")
    change_weights("m", lambda tensor: tensor.neg_(), part="o_proj")
    assert distill("--out d") == 0
    assert "Resuming after step 4" in capsys.readouterr().out and not Path("d.work").exists()
