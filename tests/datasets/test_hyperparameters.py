import numpy as np
import pandas as pd
import pytest

from pyro_pacoh import InputError
from pyro_pacoh.datasets import hpo


def test_a_plain_table_is_read(tmp_path):
    (tmp_path / "adaboost.csv").write_text(
        "dataset,hp_0,hp_1,accuracy\nwine,1,0.125,0.9\ncar,1,0.125,0.7\nwine,0.5,1,0.8\n"
    )
    wine, car = hpo("adaboost", tmp_path)
    assert (wine.label, wine.y.tolist(), car.x.tolist()) == ("wine", [0.9, 0.8], [[1, 0.125]])


@pytest.mark.parametrize("second", ["0.8 0.0 1.0 5.7E-5", "0.8 1:1.0 2:5.7E-5"])
def test_the_publishers_folder_is_read(tmp_path, second):
    (tmp_path / "adaboost").mkdir()
    with pytest.raises(InputError, match="not the adaboost grid"):
        hpo("adaboost", tmp_path)
    (tmp_path / "adaboost" / "wine").write_text(f"0.9 1.0 0.125 5.7E-5\n{second}\n")
    (wine,) = hpo("adaboost", tmp_path)
    assert (wine.label, wine.y.tolist(), wine.x[1].tolist()) == ("wine", [0.9, 0.8], [0, 1])


def test_a_missing_table_or_column_is_named(tmp_path):
    with pytest.raises(InputError, match="wistuba/TST"):
        hpo("svm", tmp_path)
    with pytest.raises(InputError, match="adaboost"):
        hpo("forest", tmp_path)
    (tmp_path / "adaboost.csv").write_text("dataset,hp_0,accuracy\nwine,1,0.9\n")
    with pytest.raises(InputError, match="hp_1"):
        hpo("adaboost", tmp_path)


@pytest.mark.parametrize(("learner", "settings"), [("svm", 288), ("adaboost", 108)])
def test_the_published_tables(data_folder, learner, settings):
    tasks = hpo(learner, data_folder)
    assert tasks.sizes.tolist() == [settings] * 50
    table = pd.read_csv(next(data_folder.glob(f"hpo/{learner}.csv*")))
    np.testing.assert_allclose(tasks.y, table["accuracy"])
