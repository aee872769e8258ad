"""A Hugging Face encoder, cut into lower layers that are frozen and upper layers that adapt."""

import copy
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import InputError, ModelError, require
from ...runtime.isolation import isolated
from ...settings import check_count
from ...tasks.splitting import ragged_arange

_TEXTS_AT_ONCE = 32


class TextEncoder:
    """Turns texts into the inputs of a `TextClassifier`. It needs the extra `text`.

    The frozen layers run once, in `features`. A text is then the mean of its tokens' states; the
    two texts of a pair count equally, so a short mention is not lost in its sentence.

    Args:
        model: a name on the Hugging Face Hub, a folder, or a loaded BERT-like model.
        tokenizer: a loaded tokenizer, needed only with a loaded model.
        frozen: how many layers, from the bottom, are frozen; by default all. The others adapt.
        max_tokens: longer texts are cut.
    """

    def __init__(
        self,
        model: Any = "sentence-transformers/all-MiniLM-L6-v2",
        tokenizer: Any = None,
        *,
        frozen: int | None = None,
        max_tokens: int = 128,
    ) -> None:
        check_count("max_tokens", max_tokens, least=8)
        with isolated(0):
            self._lower, self._tokenizer = _loaded(model, tokenizer)
        config = self._lower.config
        self.name, self.width = config.name_or_path or config.model_type, config.hidden_size
        self.max_tokens = min(max_tokens, self._tokenizer.model_max_length, _positions(self._lower))
        self.frozen = config.num_hidden_layers if frozen is None else frozen
        check_count("frozen", self.frozen, least=0)
        if self.frozen > config.num_hidden_layers:
            raise InputError(
                f"{self.name} has {config.num_hidden_layers} layers, so frozen cannot be {frozen}."
            )
        self.upper = UpperLayers([])
        if self.frozen < config.num_hidden_layers:
            self._cut()

    def features(self, texts: Iterable[str], pairs: Iterable[str] | None = None) -> np.ndarray:
        """What the frozen layers make of each text, or of each text followed by its pair.

        If all layers are frozen the shape is (texts, width). Otherwise it is (texts, max_tokens,
        width + 1): each token's state and, last, its weight in the mean, which is 0 for padding.
        """
        columns = [_texts(texts, "texts")] + ([] if pairs is None else [_texts(pairs, "pairs")])
        if len(columns[0]) != len(columns[-1]):
            raise InputError(
                f"There are {len(columns[-1])} pairs for {len(columns[0])} texts. Give one each."
            )
        rows = list(zip(*columns, strict=True))
        # Each distinct text runs once, beside others of like length so that little is padding.
        distinct = sorted(dict.fromkeys(rows), key=lambda row: sum(map(len, row)))
        shape = (self.max_tokens, self.width + 1) if self.upper.layers else (self.width,)
        found = torch.zeros(len(distinct), *shape)
        for start in range(0, len(distinct), _TEXTS_AT_ONCE):
            states = self._states(*zip(*distinct[start : start + _TEXTS_AT_ONCE], strict=True))
            states = states if self.upper.layers else self.upper(states)
            found[start : start + len(states), : states.shape[1]] = states
        places = {row: place for place, row in enumerate(distinct)}
        return found[[places[row] for row in rows]].numpy()

    def _states(self, *columns: Iterable[str]) -> Tensor:
        tokens = self._tokenizer(
            *map(list, columns),
            padding=True,
            truncation=True,
            max_length=self.max_tokens,
            return_tensors="pt",
        )
        real = tokens["attention_mask"]
        segments = nn.functional.one_hot(_is_second(tokens).long()) * real[..., None]
        weights = (segments / segments.sum(1, keepdim=True).clamp(min=1)).sum(-1, keepdim=True)
        with torch.no_grad():
            states = self._lower(**tokens.to(self._lower.device)).last_hidden_state.cpu()
        return torch.cat([states, weights / weights.sum(1, keepdim=True)], -1)

    def _cut(self) -> None:
        """Move the upper layers out of the model, and check that the two parts make the whole."""
        trial = ["a", "text", "a longer text " * 4]  # the short ones will share a row
        whole = self.upper(self._states(trial))
        depth = self._lower.config.num_hidden_layers
        stacks = (module for module in self._lower.modules() if isinstance(module, nn.ModuleList))
        try:
            stack = next(stack for stack in stacks if len(stack) == depth)
            self.upper = UpperLayers(stack[self.frozen :]).cpu()
            del stack[self.frozen :]
            torch.testing.assert_close(self.upper(self._states(trial)), whole, atol=1e-4, rtol=1e-3)
        except (StopIteration, AssertionError, TypeError, IndexError, RuntimeError) as error:
            raise ModelError(
                f"The layers of {self.name} cannot be run apart from the rest. Leave out frozen=, "
                "or use a BERT, RoBERTa or DistilBERT model."
            ) from error

    def __repr__(self) -> str:
        return f"TextEncoder({self.name!r}, frozen={self.frozen}, max_tokens={self.max_tokens})"


class UpperLayers(nn.Module):
    """Maps tokens' states and weights, (texts, tokens, width + 1), to (texts, width)."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        is_real = x[..., -1] != 0
        tokens, owners = x[is_real], is_real.nonzero()[:, 0]
        states = tokens[:, :-1]
        if self.layers and len(tokens):
            states = self._through_layers(states, owners, is_real.sum(-1).tolist(), x.shape[1])
        return x.new_zeros(len(x), x.shape[-1] - 1).index_add(0, owners, tokens[:, -1:] * states)

    def _through_layers(
        self, states: Tensor, owners: Tensor, lengths: list[int], room: int
    ) -> Tensor:
        """Short texts share a row, in which each attends to itself, so that little is padding."""
        places = torch.from_numpy(_packed(lengths, room)).to(owners)
        shape = int(places.max()) // room + 1, room
        texts = owners.new_full((math.prod(shape),), -1).index_copy(0, places, owners).view(shape)
        apart = (texts[:, None, :, None] != texts[:, None, None]).to(states)
        rows = states.new_zeros(texts.numel(), states.shape[1]).index_copy(0, places, states)
        rows = rows.unflatten(0, shape)
        for layer in self.layers:
            output = layer(rows, apart * torch.finfo(states.dtype).min)
            rows = output[0] if isinstance(output, tuple) else output
        return rows.flatten(0, 1)[places]


def _is_second(tokens: Any) -> Tensor:
    """Which tokens belong to the second text of a pair. Many tokenizers give no token types."""
    if not tokens.is_fast:
        return tokens.get("token_type_ids", 0 * tokens["attention_mask"]) == 1
    rows = [[text == 1 for text in each.sequence_ids] for each in tokens.encodings]
    return torch.tensor(rows).cumsum(1) > 0


def _positions(model: Any) -> int:
    """How many tokens the model has positions for. RoBERTa's start after that of the padding."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    count = getattr(model.config, "max_position_embeddings", sys.maxsize)
    return count if padding is None else count - padding - 1


def _packed(lengths: list[int], room: int) -> np.ndarray:
    """Each token's place, if each text, from the longest, goes in the first row with room."""
    used, starts = np.zeros(len(lengths), int), np.zeros(len(lengths), int)
    for text in np.argsort(lengths)[::-1]:
        row = (used + lengths[text] <= room).argmax()
        starts[text] = row * room + used[row]
        used[row] += lengths[text]
    return starts.repeat(lengths) + ragged_arange(np.array(lengths))


def _loaded(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    """Our own copy of the model, without dropout, and its tokenizer."""
    transformers = require("transformers", "text", ModelError)
    if isinstance(model, nn.Module):
        if tokenizer is None:
            raise InputError("A loaded model needs its tokenizer: TextEncoder(model, tokenizer).")
        model = copy.deepcopy(model)
    else:
        try:
            if tokenizer is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(model)
            model = transformers.AutoModel.from_pretrained(model)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The encoder {model!r} could not be loaded. Check its name and the connection, "
                f"or name a folder that holds it. transformers said: {error}"
            ) from None
    model = model.base_model
    model.set_attn_implementation("eager")  # the fused kernels have no second derivative
    return model.float().eval().requires_grad_(False), tokenizer


def _texts(values: Iterable[str], what: str) -> list[str]:
    if isinstance(values, str):
        raise InputError(f"{what} must be a list of texts. Put a single one in brackets.")
    texts = list(values)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"{what} has {text!r} at row {row}, not a text. Leave that row out.")
    return list(map(str, texts))
