"""Tasks whose latents are Gaussian, and reach the targets through a linear function f.

`declared` and `probed` read that structure off a model's Pyro code, as a `program`. `exact`,
`variational` and `last_layer` solve it, and `conditioned` predicts from their posteriors.
"""
