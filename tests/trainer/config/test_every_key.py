"""Every config key has an effect: an option that does nothing is a fault.

For each key, meshmoe runs with and without a new value, and an observer (observers.py) must
see a difference. A new key fails `test_every_key_has_a_case` until it has a row in key_cases.py.
"""

import ast
import contextlib
import functools
import json
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import ByteLevelBPETokenizer

from meshmoe.trainer.config.schema import key_types
from meshmoe.trainer.errors import UserError
from tests.helpers import ROOT, small_run
from tests.images import image_corpus
from tests.trainer.config import observers
from tests.trainer.config.key_cases import (
    CASES,
    DENSE_WIDTH,
    MAKES_A_RUN_POSSIBLE,
    NEEDS_EQUIPMENT,
    OBSERVER_OF,
    PRETRAINED,
    REFUSED_ALONE,
    RELEASED,
)
from tests.trainer.config.observers import TEXT
from tests.trainer.pretrained.helpers import exported


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with finished runs, an adapter, images, a tokenizer, and a refused model."""
    folder = tmp_path_factory.mktemp("saved")
    with contextlib.chdir(folder):
        small_run(f"run_dir={folder}/moe train.steps=1 train.global_batch_size=4 {TEXT}")
        small_run(f"run_dir={folder}/dense train.steps=1 model.moe.num_experts=0 {DENSE_WIDTH}")
        base = shutil.copytree(RELEASED / "model", folder / "base")
        small_run(f"run_dir=adapted lora=all {PRETRAINED} model.path={base} {TEXT}")
        exported("adapted", "adapter", "--adapter")
        base.rename("moved")
    image_corpus(folder / "images")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(ROOT / "LICENSE")], vocab_size=300, show_progress=False)
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    config = shutil.copytree(RELEASED / "model", folder / "with_dropout") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_dropout": 0.1}))
    return folder


@pytest.fixture(scope="module")
def observe(ranks, saved):
    """Return a cached `observe(observer, overrides)`: many keys have the same baseline."""

    @functools.cache
    def run(observer, overrides):
        overrides = overrides.replace("SAVED", str(saved))
        if observer is observers.operations:
            return observer(overrides, ranks)
        return observer(overrides)

    return run


def assert_has_effect(observe, observer, key, row):
    settings, value = row if isinstance(row, tuple) else ("", row)
    changed = observe(observer, f"{settings} {key}={value}") != observe(observer, settings)
    assert changed, f"{key}={value} has no effect on {observer.__name__}"


def test_every_key_has_a_case():
    assert sorted([*OBSERVER_OF, *MAKES_A_RUN_POSSIBLE, *NEEDS_EQUIPMENT]) == sorted(key_types())


@pytest.mark.slow
@pytest.mark.parametrize("key", OBSERVER_OF)
def test_key_has_an_effect(key, observe):
    observer = OBSERVER_OF[key]
    assert_has_effect(observe, observer, key, CASES[observer][key])


@pytest.mark.parametrize("key", REFUSED_ALONE)
def test_key_is_refused_alone(key):
    with pytest.raises(UserError, match=key.partition(".")[0]):
        small_run(f"{key}={REFUSED_ALONE[key]}")


@pytest.mark.slow
@pytest.mark.parametrize("key", MAKES_A_RUN_POSSIBLE)
def test_key_makes_a_run_possible(key, observe):
    settings, value = MAKES_A_RUN_POSSIBLE[key]
    with pytest.raises(UserError):
        observe(observers.metrics, settings)
    assert observe(observers.metrics, f"{settings} {key}={value}")


@pytest.mark.slow
@pytest.mark.parametrize("observer", CASES)
def test_a_key_that_does_nothing_is_caught(observer, observe):
    """An observer that saw noise, or an echo of the config, would let every key pass."""
    rows = [row for row in CASES[observer].values() if isinstance(row, tuple)]
    settings = rows[0][0] if rows else ""
    with pytest.raises(AssertionError, match="has no effect"):
        # No run here saves that many checkpoints.
        assert_has_effect(observe, observer, "checkpoint.keep", (settings, "99"))


def strings_in(node, constants):
    """Yield the string literals in `node`, and those of the module's constants that it uses."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.Constant) and isinstance(inner.value, str):
            yield inner.value
        elif isinstance(inner, ast.Name) and inner.id in constants:
            yield from strings_in(constants[inner.id], {})


@functools.cache
def keys_set_by_other_tests():
    """Return the keys that a test sets and then asserts on. Expecting an error does not count."""
    keys = set()
    for file in set((ROOT / "tests").rglob("test_*.py")) - {Path(__file__)}:
        module = ast.parse(file.read_text()).body
        constants = {ast.unparse(n.targets[0]): n.value for n in module if type(n) is ast.Assign}
        for test in module:
            if not (isinstance(test, ast.FunctionDef) and test.name.startswith("test_")):
                continue
            source = ast.unparse(test)
            if "assert " in source and "pytest.raises" not in source:
                for text in strings_in(test, constants):
                    # `key=value`, or a dotted key on its own that an f-string completes.
                    keys.update(re.findall(r"[\w.]+(?==)|^\w+\.[\w.]+$", text))
    return keys


@pytest.mark.parametrize("key", NEEDS_EQUIPMENT)
def test_key_is_set_by_a_test_that_has_the_equipment(key):
    assert key in keys_set_by_other_tests()
