"""Set-up shared by the tests and the docstring examples."""

import os
from pathlib import Path

import matplotlib
import pytest
import torch

matplotlib.use("Agg")
torch.set_num_threads(1)  # the tensors are small, and the tests run in parallel processes


@pytest.fixture
def data_folder():
    """The folder of public data sets; a test that asks for it is skipped without one."""
    if not os.environ.get("PYRO_PACOH_DATA"):
        pytest.skip("PYRO_PACOH_DATA does not name a folder of data sets")
    return Path(os.environ["PYRO_PACOH_DATA"])
