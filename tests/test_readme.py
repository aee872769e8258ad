"""The README's examples run, and print what the README says."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", README, re.DOTALL)


def numbers(table):
    return np.array([row.split()[1:] for row in table.splitlines()[1:]], dtype=float)


def test_the_examples(capsys):
    names, printed = {}, []
    for code in blocks("python"):
        exec(code, names)
        printed.append(numbers(capsys.readouterr().out))
    plt.close("all")
    # Another processor rounds differently, and a fit amplifies that.
    for found, shown, slack in zip(printed, blocks("text"), (1.0, 5.0), strict=True):
        np.testing.assert_allclose(found, numbers(shown), atol=slack)

    design = np.c_[np.ones(10), np.arange(10)]
    gain = design.T @ np.linalg.inv(design * [25**2, 6**2] @ design.T + 25**2 * np.eye(10))
    reactions = names["past"].y.numpy().reshape(-1, 10)
    covariance = np.linalg.inv(np.eye(2) / 30**2 + len(reactions) * gain @ design)
    exact = covariance @ (np.array([250, 0]) / 30**2 + gain @ reactions.sum(0))
    for posterior in names["fits"].values():
        errors = (posterior.summary()["mean"] - exact) / np.diag(covariance) ** 0.5
        assert errors.abs().max() < 0.2

    mean, stddev = printed[1][:, :2].T
    assert np.all(np.abs(names["new"]["Reaction"][7:] - mean) < 3 * stddev)
