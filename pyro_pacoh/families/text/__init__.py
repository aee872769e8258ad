"""Few-shot text classification on a pretrained encoder."""

from .classifier import TextClassifier
from .encoder import TextEncoder

__all__ = ["TextClassifier", "TextEncoder"]
