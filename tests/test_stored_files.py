"""What earlier versions stored opens whole. The folders under stored/ are never rewritten."""

import shutil

import numpy as np
import pytest
from stored_files import CHECKPOINTS, STORED, TOKENS, TRAINING, logits, model_of_the_run

import jax_metal_ops as jmo
from jax_metal_ops import models


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def folder(request):
    return STORED / request.param


def assert_as_stored(value, folder, name):
    np.testing.assert_allclose(value, np.load(folder / "expected.npz")[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_opens(folder, name):
    model = models.load_pretrained(folder / name)
    assert model.config == CHECKPOINTS[name]
    assert_as_stored(logits(model), folder, name)


def test_an_adapter_opens(folder):
    model = models.load_pretrained(folder / "diffusion", adapter=folder / "adapter")
    assert_as_stored(logits(model), folder, "adapter")


def test_an_interrupted_run_ends_as_it_would_have(folder, tmp_path):
    run, model = shutil.copytree(folder / "run", tmp_path / "run"), model_of_the_run(seed=1)
    with jmo.default_implementation("xla"):
        reports = models.train(model, TOKENS, **TRAINING, out=run, resume=True).reports
    assert_as_stored([report.loss for report in reports], folder, "losses")
    assert_as_stored(logits(model), folder, "run")
