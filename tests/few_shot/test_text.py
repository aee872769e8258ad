"""The text encoder and classifier, on a tiny BERT with random weights."""

import numpy as np
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh import TextClassifier, TextEncoder
from pyro_pacoh.model.hypotheses import Hypotheses
from pyro_pacoh.model.predictive import Sampled
from tests.bnn.support import bound, fit, gradient

transformers = pytest.importorskip("transformers")

WORDS = ["a", "longer", "text", "red", "green", "blue", "cat", "dog", "fish", "is", "here"]
TEXTS = ["red", "a blue cat is here", "green dog", "red"]


class Unbatched(Hypotheses):
    can_vectorize = False


@pytest.fixture(scope="module")
def parts():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(vocabulary)})
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.3,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.BertModel(config).eval(), tokenizer


def states(parts, *texts):
    model, tokenizer = parts
    with torch.no_grad():
        return model(**tokenizer(*texts, return_tensors="pt")).last_hidden_state[0].numpy()


def word_tasks(encoder):
    labels = np.repeat(WORDS[3:9], 4)
    texts = [f"{word} {word} {word} {WORDS[i % 3]}" for i, word in enumerate(labels)]
    x = encoder.features(texts)
    return x, labels, pacoh.few_shot_tasks(x, labels, ways=2, shots=3, count=8)


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_the_frozen_and_the_upper_layers_make_the_whole_model(parts, frozen):
    encoder = TextEncoder(*parts, frozen=frozen, max_tokens=12)
    x = torch.from_numpy(encoder.features(TEXTS))
    assert x.shape == ((4, 16) if frozen == 2 else (4, 12, 17))
    pooled = x if frozen == 2 else encoder.upper(x)
    wanted = np.stack([states(parts, text).mean(0) for text in TEXTS])
    assert pooled.numpy() == pytest.approx(wanted, abs=1e-5)
    assert len(parts[0].encoder.layer) == 2
    assert all(weight.requires_grad for weight in parts[0].parameters())


@pytest.mark.parametrize("frozen", [1, 2])
def test_batched_scores_and_predictions_equal_the_pyro_code(parts, frozen):
    encoder = TextEncoder(*parts, frozen=frozen, max_tokens=8)
    x = encoder.features(TEXTS)
    tasks = pacoh.Tasks.from_arrays([(x, list("abca")), (x[:1], ["b"])])
    model, phi, batch = bound(TextClassifier(encoder, hidden=2), tasks)
    ours, generic = model.hypotheses, Unbatched(model)
    torch.testing.assert_close(ours.typical(phi, batch), generic.typical(phi, batch))
    z = ours.draw(phi, batch, 3).detach()
    scores = [torch.stack(each.score(phi, z, batch)) for each in (ours, generic)]
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*(gradient(each, phi) for each in scores))

    phis = {name: value[None] for name, value in phi.items()}
    adapted = Sampled(model, phis, batch, torch.zeros(1, 2, 3), z[None])
    found = (each.predict(adapted, batch).log_prob(batch.y) for each in (ours, generic))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("types", [[], ["token_type_ids"]])
def test_the_two_texts_of_a_pair_count_equally(parts, types, monkeypatch):
    monkeypatch.setattr(parts[1], "model_input_names", ["input_ids", "attention_mask", *types])
    tokens = states(parts, "a blue cat is here", "cat")
    wanted = (tokens[:7].mean(0) + tokens[7:].mean(0)) / 2
    found = TextEncoder(*parts).features(["a blue cat is here", "dog"], ["cat", "a red dog"])
    assert found[0] == pytest.approx(wanted, abs=1e-5)


def test_a_text_is_cut_to_the_positions_that_roberta_has(parts):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.RobertaConfig(vocab_size=16, max_position_embeddings=22, **sizes)
    encoder = TextEncoder(transformers.RobertaModel(config), parts[1])
    assert encoder.max_tokens == 20
    assert (encoder.features(["red " * 50]) == encoder.features(["red " * 18])).all()


def test_a_folder_loads_and_long_empty_and_no_texts_are_taken(parts, tmp_path):
    for part in parts:
        part.save_pretrained(tmp_path)
    encoder = TextEncoder(tmp_path, max_tokens=8)
    found = encoder.features(["red " * 100, ""])
    assert found[0] == pytest.approx(states(parts, "red " * 6).mean(0), abs=1e-5)
    assert found[1] == pytest.approx(states(parts, "").mean(0), abs=1e-5)
    assert encoder.features([]).shape == (0, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda parts: TextEncoder(parts[0]), "needs its tokenizer"),
        (lambda parts: TextEncoder(*parts, frozen=3), "has 2 layers"),
        (lambda parts: TextEncoder(*parts).features("red"), "list of texts"),
        (lambda parts: TextEncoder(*parts).features(["red", None]), "None at row 1"),
        (lambda parts: TextEncoder(*parts).features(TEXTS, ["cat"]), "1 pairs for 4 texts"),
        (
            lambda parts: TextClassifier().bind(word_tasks(TextEncoder(*parts, frozen=1))[2]),
            "pass that same encoder",
        ),
        (lambda parts: TextClassifier().bind(pacoh.datasets.Sinusoid().tasks()), "are classes"),
    ],
)
def test_mistakes_are_named(parts, call, message):
    with pytest.raises(pacoh.PacohError, match=message):
        call(parts)


@pytest.mark.parametrize("frozen", [1, 2])
@pytest.mark.parametrize("objective", ["maml", "pacmaml"])
def test_a_prior_learned_on_two_classes_tells_six_apart(parts, frozen, objective, tmp_path):
    encoder = TextEncoder(*parts, frozen=frozen, max_tokens=8)
    model, (x, labels, tasks) = TextClassifier(encoder), word_tasks(encoder)
    posterior = pacoh.fit(model, tasks, objective=objective, steps=3, seed=0, progress=False)
    posterior = TextClassifier.with_classes(posterior, labels)
    seen = np.arange(len(x)) % 4 < 3
    descent = pacoh.Descent(50, 1.0)  # random weights give nearly parallel features
    prediction = posterior.adapt(x[seen], labels[seen], method=descent).predict(x[~seen])
    assert prediction.probabilities.shape == (6, 6)
    assert prediction.labels.tolist() == labels[~seen].tolist()

    posterior.save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh", model=model if frozen == 1 else None)
    again = loaded.adapt(x[seen], labels[seen], method=descent).predict(x[~seen])
    assert again.probabilities == pytest.approx(prediction.probabilities)


@pytest.mark.parametrize("frozen", [1, 2])
def test_the_heads_mode_is_logistic_regression_on_the_learned_features(parts, frozen):
    linear_model = pytest.importorskip("sklearn.linear_model")
    encoder = TextEncoder(*parts, frozen=frozen, max_tokens=8)
    x, labels, tasks = word_tasks(encoder)
    posterior = fit(TextClassifier(encoder), tasks, objective="fomaml", steps=1)
    posterior = TextClassifier.with_classes(posterior, sorted(set(labels)))
    phi = {name: value[0] for name, value in posterior.phis.items()}
    learned = posterior.model.features(phi, phi.get("layer_mean"), torch.from_numpy(x)).double()
    rival = linear_model.LogisticRegression(C=3, fit_intercept=False, tol=1e-8, max_iter=1000)
    wanted = rival.fit(learned[::2], labels[::2]).predict_proba(learned)
    mode = pacoh.HeadMode(3)
    found = posterior.adapt(x[::2], labels[::2], method=mode).predict(x)
    assert found.probabilities == pytest.approx(wanted, abs=1e-3)
    assert posterior.adapt(method=mode).predict(x).probabilities == pytest.approx(1 / 6)


def test_the_upper_layers_adapt(parts):
    encoder = TextEncoder(*parts, frozen=1, max_tokens=8)
    tasks = word_tasks(encoder)[2]
    posterior = pacoh.fit(TextClassifier(encoder), tasks, objective="maml", steps=1, progress=False)
    moved = posterior.adapt(*tasks[0]).sample(1)["layers"] - posterior.sample()["layer_mean"]
    assert (moved != 0).mean() > 0.5
