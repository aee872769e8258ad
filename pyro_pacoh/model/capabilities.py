"""What a model's Pyro code allows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Capabilities:
    """The findings of the checked run of a user's model. The defaults describe a ready model.

    The fields are saved with a prior, so their names are part of the file format, and a new
    one needs a default that holds for files without it.

    Attributes:
        can_pad: each point's term depends on the hypothesis and on that point alone.
        can_pad_evidence: points depend on earlier ones only, so padding leaves ln Z unchanged.
        is_pointwise: every observed site and factor has a term for each point.
        site_per_point: the targets are observed in a loop over the points.
        follows_context: a row depends on earlier rows' inputs, so a query needs its context's.
        mixes_rows: further rows change a row's distribution, so a hypothesis holds only for the
            inputs on which it was learned.
        has_factors: the likelihood has a factor or a mask.
        factor_sites: observed sites beside the targets', which count as factors.
        can_vectorize: the code runs under `vmap`.
        can_vectorize_tasks: it does so over tasks too, as it never branches on their data.
        fills_in_place: under `vmap` it needs `BatchedBuffers`.
        can_reparameterise: gradients flow through draws from the prior.
        has_flexible_prior: there is a mixture or a flow, so a posterior may have several modes.
        several_modes: a scan found them in the posteriors of "tasks", or only of short "contexts".
        has_continuous_latents: without one, a task's evidence is a finite sum.
        discrete: the number of values of each discrete entry of z.
        summed_sites: the same, by name, for the discrete latents that each point has.
        grows: the number of latents depends on the points.
        prior_reads_rows: their number or their distribution does.
        likelihood_has_latents, likelihood_has_parameters: the prior must pass these on.
        hidden_sites: sites of the likelihood that are no part of a hypothesis.
        shared_sites: of a hierarchical model, the sites of the hyper-prior.
        task_axes: of a hierarchical model, the axis of its plate in each site that has one.
        ordered_by: the input by which rows were sorted, if the model takes them as a sequence.
        evidence: how a user's code is solved: as a Gaussian program that is "declared" or
            "probed", or else by "importance" or "prior" sampling.
        learned_centring: the degrees of centring of `LocScaleReparam` that are part of φ.
        predicts: "point" for a loss that returns its prediction; "joint" for one distribution
            over all points.
        cannot_predict: the reason, if the model can only be fitted and adapted.
        support: the targets that the likelihood allows, if that depends on nothing else.
    """

    can_pad: bool = True
    can_pad_evidence: bool = False
    is_pointwise: bool = False
    site_per_point: bool = False
    follows_context: bool = False
    mixes_rows: bool = False
    has_factors: bool = False
    factor_sites: tuple[str, ...] = ()
    can_vectorize: bool = True
    can_vectorize_tasks: bool = True
    fills_in_place: bool = False
    can_reparameterise: bool = True
    has_flexible_prior: bool = False
    several_modes: str | None = None
    has_continuous_latents: bool = True
    discrete: tuple[int, ...] = ()
    summed_sites: Mapping[str, int] | None = None
    grows: bool = False
    prior_reads_rows: bool = False
    likelihood_has_latents: bool = False
    likelihood_has_parameters: bool = False
    hidden_sites: tuple[str, ...] = ()
    shared_sites: tuple[str, ...] = ()
    task_axes: Mapping[str, int] | None = None
    ordered_by: int | None = None
    evidence: str | None = None
    learned_centring: tuple[str, ...] = ()
    predicts: str = "distribution"
    cannot_predict: str | None = None
    support: Mapping[str, Any] | None = None

    @property
    def has_row_terms(self) -> bool:
        """Whether the log likelihood is a sum over the rows."""
        return self.can_pad or self.is_pointwise

    @property
    def predicts_after_context(self) -> bool:
        """Whether a prediction needs the context's rows, and not only the hypothesis."""
        needs_rows = self.prior_reads_rows or self.site_per_point or self.follows_context
        return needs_rows or self.predicts == "joint"
