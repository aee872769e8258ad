"""The published PACOH-GP-MAP in GPyTorch, which `same_accuracy` times."""

import time

import gpytorch
import numpy as np
import torch


class _TaskGP(gpytorch.models.ExactGP):
    """One task, or with a leading axis a batch of tasks."""

    def __init__(self, x, y, shared):
        super().__init__(x, y, shared["likelihood"])
        self.shared = shared

    def forward(self, x):
        covariance = self.shared["kernel"](self.shared["features"](x))
        return gpytorch.distributions.MultivariateNormal(self.shared["mean"](x)[..., 0], covariance)


def _network(outputs):
    layers = []
    for inputs in (2, 32, 32, 32):
        layers += [torch.nn.Linear(inputs, 32), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(32, outputs))


class Baseline:
    """Shared 4 × 32 tanh networks for the mean and the kernel's features, on standardised data.

    A step takes `batch_size` tasks: in a loop, as the PACOH research code does, or `batched`.
    """

    def __init__(self, tasks, batched=False, batch_size=5, rate=1e-3, weight_decay=0.0):
        self.shared = torch.nn.ModuleDict(
            {
                "mean": _network(1),
                "features": _network(2),
                "kernel": gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2)),
                "likelihood": gpytorch.likelihoods.GaussianLikelihood(),
            }
        )
        self.units = [(part.mean(0), part.std(0)) for part in (tasks.x, tasks.y)]
        self.x, self.y = self._standardised(tasks)
        self.models = [_TaskGP(x, y, self.shared) for x, y in zip(self.x, self.y, strict=True)]
        self.batch = _TaskGP(self.x, self.y, self.shared) if batched else None
        self.evidence = gpytorch.mlls.ExactMarginalLogLikelihood(
            self.shared["likelihood"], self.models[0]
        )
        networks, others = (
            [each for name in names for each in self.shared[name].parameters()]
            for names in (("mean", "features"), ("kernel", "likelihood"))
        )
        groups = [{"params": networks, "weight_decay": weight_decay}, {"params": others}]
        self.optimiser = torch.optim.AdamW(groups, rate, weight_decay=0.0)
        self.batch_size, self.rng = batch_size, np.random.default_rng(0)

    def train(self, steps):
        """Take further steps, and give their CPU seconds."""
        start = time.process_time()
        self.shared.train()
        for _ in range(steps):
            self.optimiser.zero_grad()
            chosen = self.rng.choice(len(self.x), self.batch_size, replace=False)
            if self.batch:
                self.batch.set_train_data(self.x[chosen], self.y[chosen], strict=False)
            models = [self.batch] if self.batch else [self.models[i] for i in chosen]
            scores = (self.evidence(gp(*gp.train_inputs), gp.train_targets) for gp in models)
            (-sum(scores).sum()).backward()
            self.optimiser.step()
        return time.process_time() - start

    def predict(self, episodes):
        """The mean at each query point."""
        model = _TaskGP(*self._standardised(episodes.context), self.shared).eval()
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            mean = model(self._standardised(episodes.query)[0]).mean
        shift, scale = self.units[1]
        return (shift + scale * mean.flatten()).numpy()

    def _standardised(self, tasks):
        return [
            ((part - shift) / scale).float().unflatten(0, (len(tasks), -1))
            for part, (shift, scale) in zip((tasks.x, tasks.y), self.units, strict=True)
        ]
