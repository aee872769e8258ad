"""PACOH-NN: a learned diagonal Gaussian prior over the weights of a neural network."""

from .architectures import MLP, ConvNet
from .model import BNN

__all__ = ["BNN", "MLP", "ConvNet"]
