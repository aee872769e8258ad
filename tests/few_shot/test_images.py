"""From a folder of images to a few-shot classifier, on tiny networks with random weights."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import pyro_pacoh as pacoh
from pyro_pacoh import ImageClassifier, ImageEncoder
from pyro_pacoh.datasets import image_folder

PIXELS = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
FLOATS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0), "yellow": (200, 200, 0)}
MEAN_COLOUR = ImageEncoder(nn.Identity(), size=8, mean=0.0, std=1.0)


def write_folder(root, names, count):
    random = np.random.default_rng(count)
    for name in names:
        (root / name).mkdir(parents=True)
        for i in range(count):
            pixels = COLOURS[name] + random.integers(50, size=(9 + i, 12, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{i}.png")
    return root


@pytest.mark.filterwarnings("ignore::pyro_pacoh.ReliabilityWarning")  # of the unseen colours
def test_a_prior_from_one_folder_classifies_the_images_of_another(tmp_path):
    encoder = ImageEncoder(nn.Identity(), size=8)
    files, labels = image_folder(write_folder(tmp_path / "past", ["blue", "red"], 4))
    tasks = pacoh.few_shot_tasks(encoder.features(files), labels, ways=2, shots=4, count=8)
    pacoh.fit(ImageClassifier(2), tasks, steps=3, seed=0, progress=False).save(tmp_path / "prior")

    files, labels = image_folder(write_folder(tmp_path / "few", COLOURS, 1))
    posterior = ImageClassifier.with_classes(pacoh.load(tmp_path / "prior"), labels)
    new = image_folder(write_folder(tmp_path / "new", COLOURS, 2))
    adapted = posterior.adapt(encoder.features(files), labels)
    assert adapted.predict(encoder.features(new.files)).labels.tolist() == new.labels.tolist()


def test_a_folder_is_searched_at_any_depth_without_its_other_files(tmp_path):
    write_folder(tmp_path, ["blue", "red"], 1)
    for name in ("red/old/A.JPG", "red/.hidden/b.jpg", "red/.c.jpg", ".cache/d.jpg", "e.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name, "JPEG")
    (tmp_path / "red/notes.txt").touch()
    (tmp_path / "green").mkdir()
    with pytest.warns(pacoh.PacohWarning, match="no images of 'green'"):
        found = image_folder(tmp_path)
    wanted = [str(tmp_path / name) for name in ("blue/0.png", "red/0.png", "red/old/A.JPG")]
    assert (found.files.tolist(), found.labels.tolist()) == (wanted, ["blue", "red", "red"])
    assert found.read(5).images.shape == (3, 3, 5, 5)


def test_every_form_of_an_image_gives_the_same_features(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    forms = [tmp_path / "a.png", Image.fromarray(PIXELS[0]), PIXELS[0], PIXELS[0] / 255, FLOATS[0]]
    wanted = np.tile(PIXELS[0].mean((0, 1)) / 255, (20, 1))
    assert MEAN_COLOUR.features(iter(forms * 4)) == pytest.approx(wanted, abs=1e-6)
    assert MEAN_COLOUR.features([]).shape == (0, 3)


def test_deep_clear_wide_and_turned_images_are_read_as_they_look(tmp_path):
    Image.fromarray(np.full((8, 8), 51 * 257, np.uint16)).save(tmp_path / "deep.png")
    wide = np.zeros((8, 24), np.uint8)
    wide[:, 8:16] = 102
    found = MEAN_COLOUR.features([tmp_path / "deep.png", Image.new("RGBA", (8, 8)), wide])
    assert found == pytest.approx(np.repeat([[0.2], [1.0], [0.4]], 3, 1), abs=1e-6)

    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned, so a viewer turns the image clockwise
    Image.fromarray(np.rot90(PIXELS[0])).save(tmp_path / "turned.png", exif=exif)
    encoder = ImageEncoder(nn.Flatten(), size=8)
    assert (encoder.features([tmp_path / "turned.png"]) == encoder.features(PIXELS[:1])).all()


@pytest.mark.parametrize("kind", ["ViT", "ResNet"])
def test_a_saved_network_gets_its_own_colours_and_any_size(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "ViT": {"hidden_size": 6, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
        | {"num_hidden_layers": 1, "intermediate_size": 4},
        "ResNet": {"embedding_size": 4, "hidden_sizes": [6], "depths": [1], "layer_type": "basic"},
    }
    config = getattr(transformers, f"{kind}Config")(**sizes[kind])
    model = getattr(transformers, f"{kind}ForImageClassification")(config).eval()
    model.save_pretrained(tmp_path)
    colours = {"image_mean": [0.5] * 3, "image_std": [0.1] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(colours))

    seen = []  # what the network's own head is given
    model.classifier.register_forward_hook(lambda _, x, y: seen.append(x[0].detach().flatten(1)))
    model((FLOATS - 0.5) / 0.1, **({"interpolate_pos_encoding": True} if kind == "ViT" else {}))
    for encoder in (ImageEncoder(tmp_path, size=8), ImageEncoder(model, size=8, mean=0.5, std=0.1)):
        assert encoder.features(PIXELS) == pytest.approx(seen[0].numpy(), abs=1e-4)
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_saved_network_is_fed_by_its_own_processor(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[6], depths=[1])
    model = transformers.ResNetModel(config).eval()
    model.save_pretrained(tmp_path)
    transformers.MobileViTImageProcessorPil().save_pretrained(tmp_path)  # blue first, from 0 to 1
    wanted = model(FLOATS.flip(1)).pooler_output.detach().flatten(1).numpy()
    assert ImageEncoder(tmp_path, size=8).features(PIXELS) == pytest.approx(wanted, abs=1e-5)


def test_a_masked_autoencoder_sees_the_whole_image():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(image_size=8, patch_size=2, **sizes))
    first, second = ImageEncoder(model, size=8).features(PIXELS[[0, 0]])
    assert first == pytest.approx(second, abs=1e-5)
    assert model.config.mask_ratio == 0.75


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: image_folder(folder / "none"), "is not a folder"),
        (lambda folder: image_folder(folder), "holds no images in folders"),
        (lambda folder: MEAN_COLOUR.features(folder), "datasets.image_folder"),
        (lambda folder: MEAN_COLOUR.features([folder / "a.png"]), r"a\.png cannot be read"),
        (lambda folder: MEAN_COLOUR.features(FLOATS - 0.5), "without standardising"),
        (lambda folder: MEAN_COLOUR.features([np.zeros((5, 8, 8))]), "1, 3 or 4 channels"),
        (lambda folder: MEAN_COLOUR.features([None]), "must be a path"),
        (lambda folder: MEAN_COLOUR.features(PIXELS[0]), "single one in brackets"),
        (lambda folder: ImageEncoder(nn.Linear(5, 2)), "The encoder failed"),
        (lambda folder: ImageEncoder(nn.Flatten(0)), "must return a tensor of shape"),
        (lambda folder: ImageEncoder(nn.Identity(), mean=(0, 1)), "three numbers"),
        (
            lambda folder: ImageClassifier().bind(
                pacoh.few_shot_tasks(FLOATS, ["a", "b"], ways=2, shots=1, count=1)
            ),
            "encoder.features",
        ),
    ],
)
def test_mistakes_are_named(call, message, tmp_path):
    with pytest.raises(pacoh.PacohError, match=message):
        call(tmp_path)
