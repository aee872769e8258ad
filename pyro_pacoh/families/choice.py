"""Models that are given a likelihood, and the one rule by which their default follows the data."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

from ..likelihoods.base import Likelihood
from ..likelihoods.classes import Bernoulli, Categorical
from ..likelihoods.counts import Binomial, NegativeBinomial
from ..likelihoods.ordinal import Ordinal
from ..model.base import Model, check_training_tasks
from ..model.data import DataSpec
from ..tasks import Scaling, Schema, Tasks
from ..tasks.batch import MEASURES


class LikelihoodModel(Model):
    """A dataclass whose field `likelihood` is a `Likelihood`, with Gaussian noise as its default.

    That default gives way to the likelihood that the table calls for.
    """

    likelihood: Likelihood

    def natural_likelihood(self, schema: Schema) -> Likelihood:
        """The likelihood that was chosen, or in place of the default the one that suits."""
        if self.likelihood != type(self).likelihood:
            return self.likelihood
        if schema.classes:
            return self.class_likelihood(schema)
        measures = dict(schema.measures)
        if "trials" in measures:
            return Binomial()
        if "exposure" in measures:
            return NegativeBinomial()
        if "stderr" in measures:
            return replace(self.likelihood, warp=None)  # type: ignore[type-var]
        return self.likelihood

    def class_likelihood(self, schema: Schema) -> Likelihood:
        """The default for targets that are classes."""
        if (count := len(schema.classes or ())) <= 2:
            return Bernoulli()
        return Ordinal(classes=count) if schema.targets[0].ordered else Categorical()

    def bind(self, tasks: Tasks, **options: Any) -> Self:
        check_training_tasks(tasks)
        likelihood = self.natural_likelihood(tasks.schema)
        likelihood.check_measures(tasks.schema)
        model = replace(self, likelihood=likelihood.sized(tasks))  # type: ignore[type-var]
        return super(LikelihoodModel, model).bind(tasks, **options)

    def attach(self, data: DataSpec) -> Self:
        model = super().attach(data)
        likelihood, scores = self.natural_likelihood(data.schema), data.facts.get("ordinal_scores")
        object.__setattr__(model, "likelihood", likelihood.attach(data.schema, scores))
        return model

    def _facts(self, data: DataSpec, tasks: Tasks) -> dict[str, Any]:
        return super()._facts(data, tasks) | self.likelihood.facts()

    @property
    def takes(self) -> Collection[str]:
        return *MEASURES, "weights"

    def learn_scaling(self, tasks: Tasks) -> Scaling:
        return self.likelihood.scaling(tasks)

    def check_targets(self, tasks: Tasks) -> None:
        self.likelihood.check_targets(tasks)
