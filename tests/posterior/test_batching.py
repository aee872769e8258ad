"""Code that `vmap` cannot take runs outside it."""

from functools import partial

import torch

from pyro_pacoh.runtime.batching import outside_vmap, over_rows


def test_code_outside_vmap_sees_all_rows_and_passes_no_gradient():
    def row(x):
        (centred,) = outside_vmap(lambda rows: (rows - rows.numpy().mean(),), x)
        return (centred * x).sum()

    x = torch.arange(24.0).view(2, 3, 4)
    slopes = over_rows(partial(over_rows, torch.func.grad(row)), x)
    torch.testing.assert_close(slopes, x - x.mean())
