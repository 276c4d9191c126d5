"""Oversized input, URLs given as paths and multi-line SLURM settings are all refused quickly."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from meshmoe.trainer.cli.main import main
from tests.helpers import ROOT, SMALL, words

LEVELS = range(1, 10)
FILES = {
    "aliases": "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in LEVELS),
    "cycle": "a: &a [*a]",
    "deep": "a: " + "[" * 200 + "]" * 200,
    "large": "# " + "a" * 300_000,
    "references": "a0: x\n" + "".join(f"a{n}: '{f'${{a{n - 1}}}' * 9}'\n" for n in LEVELS),
}
PAST_A_LIMIT = [
    *(f"train --config-dir . --config-name {name}" for name in FILES),
    "train model.num_layers=100000",
    "plan model.moe.num_experts=1e9",
    "train parallel.world_size=1e9",
    "train device=cpu parallel.world_size=5000 train.global_batch_size=5000",
    "train -m seed=range(100000)",
    "train -m seed=range(1000) train.steps=range(1,1000)",
    "train train.freeze=" + "[" * 999 + "]" * 999,
]


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))


@pytest.mark.slow
@pytest.mark.parametrize("command", PAST_A_LIMIT, ids=lambda command: command[:60])
def test_it_is_refused_within_5_seconds_and_4_gb(command):
    for name, text in FILES.items():
        Path(f"{name}.yaml").write_text(text)
    arguments = [sys.executable, "-m", "meshmoe", *command.split()]
    result = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=capped)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert "limit" in result.stderr or "≤" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "train run_dir=URL",
        "train -m seed=1,2 run_dir=URL",
        "train -m seed=1,2 hydra.sweep.dir=URL",
        "train data=text data.path=URL",
        "train data=mixture data.sources.a.path=URL",
        "train eval.sets.a=URL",
        "train model.path=URL",
        "train checkpoint.init_from=URL",
        f"prepare {ROOT}/LICENSE --tokenizer bytes --out URL",
        "checkpoint export run URL",
        "checkpoint split run URL",
        "report run --out URL",
        "doctor --json URL",
        "plan +json=URL",
    ],
)
def test_a_url_with_credentials_is_refused_unseen(command, capsys):
    assert main(words(command.replace("URL", "s3://key:hush@bucket/a.html"))) == 1
    printed = capsys.readouterr()
    assert "holds a password" in printed.err and "hush" not in printed.out + printed.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", ["doctor --json URL", "plan +json=URL", "train -cd URL"])
def test_a_url_is_refused_where_only_a_path_will_do(command, capsys):
    assert main(words(command.replace("URL", "s3://bucket/a.html"))) == 1
    assert "s3://bucket/a.html is a URL" in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("key", ["partition", "name", "gpu_type", "additional_parameters.comment"])
def test_a_launchers_setting_cannot_leave_its_line(key, capsys):
    settings = "hydra/launcher=slurm", "hydra.launcher.dry_run=true"
    assert main(["train", *SMALL, *settings, f"hydra.launcher.{key}=a\ntouch b"]) == 1
    assert "must be one line" in capsys.readouterr().err
