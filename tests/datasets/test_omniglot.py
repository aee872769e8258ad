import shutil

import numpy as np
import pytest
from PIL import Image

from pyro_pacoh import InputError
from pyro_pacoh.datasets import omniglot


def test_archive_and_folder_give_ink_on_paper(tmp_path):
    root = tmp_path / "images_background"
    for alphabet, inked in (("Greek", 4), ("Latin", 8)):
        (root / alphabet / "character01").mkdir(parents=True)
        paper = np.broadcast_to(np.arange(8) >= inked, (8, 8))
        Image.fromarray(paper).save(root / alphabet / "character01" / "01.png")
    unpacked = omniglot("background", tmp_path, size=4)
    shutil.make_archive(root, "zip", tmp_path, root.name)
    shutil.rmtree(root)
    for found in (unpacked, omniglot("background", tmp_path, size=4)):
        assert found.labels.tolist() == ["Greek/character01", "Latin/character01"]
        assert found.alphabets.tolist() == ["Greek", "Latin"]
        assert found.images.mean((1, 2, 3)) == pytest.approx([0.5, 1.0], abs=0.01)


def test_a_missing_or_damaged_archive_is_named(tmp_path):
    with pytest.raises(InputError, match="brendenlake"):
        omniglot("evaluation", tmp_path)
    (tmp_path / "images_evaluation.zip").write_text("no archive")
    with pytest.raises(InputError, match="not Omniglot"):
        omniglot("evaluation", tmp_path)


def test_the_published_counts(data_folder):
    images, labels, alphabets = omniglot("evaluation", data_folder)
    assert images.shape == (659 * 20, 1, 28, 28)
    assert (len(set(labels)), len(set(alphabets))) == (659, 20)
