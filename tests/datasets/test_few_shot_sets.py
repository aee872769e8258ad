import gzip
import json

import numpy as np
import pytest
from PIL import Image

from pyro_pacoh import InputError, datasets

COLOURS = {"n01": (255, 0, 0), "n02": (0, 51, 255)}


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    text = "\n".join(map(json.dumps, rows)).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


@pytest.mark.parametrize("listed", [False, True])
def test_both_layouts_of_mini_imagenet(tmp_path, listed):
    root = tmp_path / "mini_imagenet"
    for label, colour in COLOURS.items():
        folder = root / "images" if listed else root / "val" / label
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30, 20), colour).save(folder / f"{label}.png")
    if listed:
        (root / "val.csv").write_text("filename,label\nn01.png,n01\nn02.png,n02\n")
    for folder in (tmp_path, root):
        images, labels = datasets.mini_imagenet("val", folder, size=16)
        assert images.shape == (2, 3, 16, 16)
        assert labels.tolist() == list(COLOURS)
        assert images[:, :, 5, 9] == pytest.approx(np.array(list(COLOURS.values())) / 255)


def test_a_damaged_image_and_a_missing_set_are_named(tmp_path):
    with pytest.raises(InputError, match=r"image-net\.org"):
        datasets.mini_imagenet("train", tmp_path)
    (tmp_path / "cifar_fs/train/apple").mkdir(parents=True)
    with pytest.raises(InputError, match="holds no images"):
        datasets.cifar_fs("train", tmp_path)
    (tmp_path / "cifar_fs/train/apple/1.png").write_text("not an image")
    with pytest.raises(InputError, match=r"1\.png cannot be read"):
        datasets.cifar_fs("train", tmp_path)


def test_the_cifar_archive_keeps_each_image_with_its_class(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 2, 32, 32, 3), dtype=np.uint8)
    names, split = ["apple", "bed", "cup"], ["test", "train", "test"]
    np.savez(tmp_path / "cifar_fs_100.npz", images=pixels, class_names=names, split=split)
    images, labels = datasets.cifar_fs("test", tmp_path)
    assert labels.tolist() == ["apple", "apple", "cup", "cup"]
    assert images[3, 1, 4, 7] == pytest.approx(pixels[2, 1, 4, 7, 1] / 255)


def test_texts_are_kept_as_typed(tmp_path):
    rows = [{"split": "train", "text_a": "007", "text_b": None, "label": 1}]
    write_lines(tmp_path / "glue/sst2.jsonl.gz", rows)
    table = datasets.glue("sst2", tmp_path)
    assert table.to_dict("records") == [{"split": "train", "text": "007", "label": "1"}]
    write_lines(tmp_path / "glue/rte.jsonl", [*rows, rows[0] | {"text_b": "NA"}])
    with pytest.raises(InputError, match="no 'text_b'"):
        datasets.glue("rte", tmp_path)
    (tmp_path / "glue/qqp.jsonl").write_text("index\tsentence")
    with pytest.raises(InputError, match="not JSON lines"):
        datasets.glue("qqp", tmp_path)


def test_the_real_sets(data_folder):
    parts = [set(datasets.cifar_fs(part, data_folder).labels) for part in ("train", "val", "test")]
    assert [len(part) for part in parts] == [64, 16, 20]
    assert len(set.union(*parts)) == 100
    assert datasets.glue("mnli", data_folder).label.nunique() == 3
    contexts, query = datasets.leopard("conll", data_folder)
    counts = contexts.groupby(["k", "sample", "label"]).size()
    assert (counts == counts.index.get_level_values("k")).all()
    assert list(query) == ["text", "pair", "label"]
