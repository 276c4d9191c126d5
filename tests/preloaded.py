"""The last module that the tests' fork server imports, before it forks any rank."""

import gc

import meshmoe.trainer.cli.train  # noqa: F401  (and Hydra with it, for `warm`)

gc.freeze()  # or a rank's first full collection copies every page that torch's objects are on
