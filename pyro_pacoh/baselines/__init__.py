"""Other meta-learners, to compare with. Each is a model for the one `fit`."""

from .bmaml import BMAML
from .mlap import MLAP
from .mll import MLL
from .neural_process import NeuralProcess
from .vanilla import vanilla_bnn, vanilla_gp

__all__ = ["BMAML", "MLAP", "MLL", "NeuralProcess", "vanilla_bnn", "vanilla_gp"]
