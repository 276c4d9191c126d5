"""Installs the pretended GPUs when torch and Triton are imported. Python runs this at start-up."""

import importlib
import importlib.machinery
import sys

from tests.pretend.machine import shim


def _install(*parts):
    for part in parts:
        importlib.import_module(f"tests.pretend.{part}").install()


AFTER = {
    "torch": lambda _: _install("tensors", "runtime", "sdpa", "nccl"),
    # Not through TRITON_INTERPRET, which would tell meshmoe that this is no GPU.
    "triton.knobs": lambda knobs: vars(knobs.runtime).update(interpret=True),
    "triton": lambda _: importlib.import_module("tests.pretend.launches"),
}


class AfterImport:
    """An import hook, so that a process that never imports torch is left as it is."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in AFTER or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute, create = spec.loader.exec_module, spec.loader.create_module

        def create_module(spec):
            shim()
            return create(spec)

        def exec_module(module):
            execute(module)
            AFTER[name](module)

        spec.loader.create_module, spec.loader.exec_module = create_module, exec_module
        return spec


sys.meta_path.insert(0, AfterImport)
