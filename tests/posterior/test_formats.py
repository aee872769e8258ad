"""A prior that a release has saved opens in every later one, and predicts the same."""

import dataclasses
import inspect
import json
import re

import numpy as np
import pytest

from pyro_pacoh import settings
from pyro_pacoh.posterior.archive import VERSION, read
from pyro_pacoh.posterior.upgrade import upgrade
from tests.posterior import saved_priors

EXPECTED = json.loads(saved_priors.EXPECTED.read_text())
# Bases, and ways to adapt that no fit records.
NEVER_SAVED = {
    "Kernel._Combination",
    "Model.Wrapper",
    "Kernel._Wrapper",
    "TaskSolver.Encoded",
    "TaskSolver.MinimisedBound",
    "TaskSolver.SteinDescent",
}


@pytest.mark.parametrize("file", EXPECTED)
def test_a_saved_prior_predicts_as_it_did(file):
    np.testing.assert_allclose(saved_priors.prediction(file), EXPECTED[file], rtol=1e-4, atol=1e-4)


def test_every_format_version_has_files():
    assert {file.split("-")[0] for file in EXPECTED} >= {f"v{n}" for n in range(1, VERSION + 1)}


def test_every_class_that_a_file_may_name_is_in_one():
    named = set()
    for file in saved_priors.FOLDER.glob("*.pacoh"):
        manifest, _ = upgrade(*read(file))
        named |= set(re.findall(r'"type": "(.+?)"', json.dumps(manifest)))
    settings._import_all_settings()
    classes = {
        name
        for name, cls in settings.Settings._saved_classes.items()
        if dataclasses.is_dataclass(cls) and not inspect.isabstract(cls)
    }
    assert classes - named == NEVER_SAVED, "Add a case to saved_priors.py, and run that module."
