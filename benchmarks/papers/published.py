"""The figures of Rothfuss et al. (2023), and of Flöge's essay (2023)."""

from benchmarks.papers.methods import PROBLEMS

# RMSE and calibration error on each of the problems.
COMPARISON = {
    "vanilla GP": [(".275", ".087"), (), ("2.24", ".268"), ("2.77", ".277"), (".276", ".119")],
    "vanilla BNN": [(".327", ".055"), (), ("2.66", ".277"), ("3.94", ".307"), (".109", ".179")],
    "MLL-GP": [(".216", ".059"), (), ("1.65", ".277"), ("2.63", ".305"), (".058", ".153")],
    "MLAP": [(".219", ".086"), (), ("2.01", ".343"), ("2.47", ".344"), (".050", ".108")],
    "MAML": [(".219",), (), ("1.90",), ("2.41",), (".045",)],
    "BMAML": [(".225", ".061"), (), ("1.89", ".279"), ("2.50", ".423"), (".073", ".161")],
    "neural process": [(".224", ".057"), (), ("2.06", ".299"), ("2.59", ".319"), (".079", ".210")],
    "PACOH-GP-MAP": [
        (".213", ".058"),
        (".31",),
        ("1.49", ".267"),
        ("2.57", ".298"),
        (".056", ".155"),
    ],
    "PACOH-GP-VI": [(".218", ".057"), (), ("1.47", ".265"), ("2.70", ".311"), (".095", ".089")],
    "PACOH-GP-SVGD": [(".209", ".056"), (), ("1.50", ".262"), ("2.36", ".296"), (".065", ".098")],
    "PACOH-NN-MAP": [(".202", ".051"), (), ("1.56", ".268"), ("2.48", ".306"), (".047", ".063")],
    "PACOH-NN-SVGD": [(".195", ".046"), (), ("1.56", ".267"), ("2.41", ".302"), (".043", ".067")],
}

# RMSE and calibration error of the essay's PACOH-NN.
EXPERIMENTS = {"Sinc": ".361 / .410", "Cauchy": ".207 / .049", "ShiftedSinusoids": "1.77 / .184"}
NETWORKS = {
    "2 × 32": ".205 / .045",
    "4 × 32": ".207 / .048",
    "6 × 32": ".201 / .048",
    "8 × 32": ".205 / .053",
    "4 × 64": ".209 / .047",
    "8 × 64": ".213 / .063",
}

# RMSE on new Cauchy tasks, by the number of training tasks.
OVERFITTING = {
    "PACOH": {8: 0.258, 16: 0.234, 32: 0.213, 64: 0.192, 256: 0.177},
    "MLL-GP": {8: 0.342, 16: 0.376, 32: 0.357, 64: 0.263, 256: 0.181},
}


def figure(method, problem, score):
    """The comparison's figure as it was printed, or None."""
    pair = COMPARISON[method][PROBLEMS.index(problem)] if method in COMPARISON else ()
    return dict(zip(("rmse", "calibration_error"), pair, strict=False)).get(score)
