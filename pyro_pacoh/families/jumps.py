"""Levels that stay and then jump."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import InputError, ModelError
from ..inference.svgd import SVGD
from ..model.base import Defaults, Model
from ..model.data import DataSpec
from ..runtime.tracing import Sites
from ..settings import check_count
from ..tasks import Batch, Tasks
from .filtered import Filtered, in_order
from .regimes import Regimes

_LEAST_NOISE = 0.003  # in standard deviations of the target
_RARE = 0.1  # of the mean count of a value
_POINTS_A_STEP = 400


class Path(NamedTuple):
    """A task's hypothesis: for each row in order of time, its move as in `Regimes.paths`."""

    regimes: Regimes
    moves: Tensor


@dataclass(frozen=True)
class Jumps(Model):
    """One target along one time, which stays where it is and now and then jumps.

    The target's range is covered by regimes, which follow a Markov chain in continuous time. At
    each jump the target is drawn anew around its regime's centre, so the rate and the law of the
    jumps depend on the level. Between jumps it repeats its last value, but for a noise as small as
    the table's rounding. Other inputs and the covariates are not used. The chain starts at the
    earliest time in training; before that, joint draws only roughly follow the predictions.

    Args:
        position: that of time among the encoded inputs.
        centres: at most so many, at quantiles of the levels in the training tasks. Each has a
            lasting regime and a brief one, so a level that has held is likelier to hold on.
        groups: of tasks, each with its own rates, such as the calm and the restless.

    >>> import pyro_pacoh as pacoh
    >>> tasks = Tasks.from_arrays([(range(6), [a, a, a, a, b, b]) for a, b in [(1, 5), (9, 2)]])
    >>> posterior = pacoh.fit(Jumps(), tasks, steps=20, seed=0, progress=False)
    >>> round(float(posterior.adapt([0, 2], [5, 5]).predict([1]).mean[0]))
    5
    """

    position: int = 0
    centres: int = 16
    groups: int = 2

    # The Pyro model.

    def hyper_prior(self) -> Sites:
        """The logarithm of a rate is a sum of parts that groups and regimes share, and its own."""
        rate, groups = self.data.statistics.rate, self.groups
        size = len(self.data.statistics.centres)

        def normal(name: str, loc: Any, scale: float, *shape: int) -> tuple[str, Tensor]:
            centre = torch.zeros(shape, **self.data.like) + loc
            return name, pyro.sample(name, dist.Normal(centre, scale).to_event())

        ladder = torch.arange(groups, **self.data.like) - (groups - 1) / 2
        sites = [
            normal("log_shares", 0, 0.7, groups),
            normal("initial", 0, 1, size),
            normal("group_initial", 0, 0.7, groups, size),
            normal("log_rate", math.log(rate) + ladder, 1, groups),
            normal("leaving", torch.tensor([-1, 1], **self.data.like).repeat(size // 2), 0.7, size),
            normal("group_leaving", 0, 0.5, groups, size),
            normal("arriving", 0, 1, size),
            normal("group_arriving", 0, 0.5, groups, size),
            normal("pairs", 0, 0.7, size, size),
            normal("log_reach", 0, 1),
            normal("log_width", math.log(3 / size), 1.5, size),
            normal("log_late_speed", 0, 0.5),
            normal("log_tie", math.log(0.05 / rate), 1.5),
        ]
        return dict(sites)

    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Path:
        """The task's group; then, in order of time, each row's move."""
        regimes, time = self.chain(phi), x[:, self.position].sort().values
        stay, moved = regimes.moves(time[:-1], time[1:])
        table, size = torch.cat([moved, stay[..., None]], -1), len(regimes.centre)
        group = pyro.sample("group", dist.Categorical(regimes.shares))[None]
        regime, moves = group, [group[:0]]
        for i in range(len(time)):
            odds = table[i - 1][group, regime] if i else regimes.opening(time[0])[group]
            moves.append(move := pyro.sample(f"move{i}", dist.Categorical(odds[0]))[None])
            regime = move.where(move < size, regime)
        return Path(regimes, torch.cat(moves))

    def likelihood(
        self, hypothesis: Path, x: Tensor, y: Tensor | None = None, **extras: Tensor
    ) -> Tensor:
        """After a jump y is normal around its regime's centre, and otherwise around the last y."""
        regimes, moves = hypothesis
        order = x[:, self.position].argsort(stable=True)
        places, jumps = order.argsort(), moves < len(regimes.centre)
        loc = pad(regimes.centre, (0, 1))[moves]
        scale = torch.cat([regimes.width, regimes.noise[None]])[moves]
        if y is not None:
            loc = loc.where(jumps, y[order].roll(1))
            return pyro.sample("y", dist.Normal(loc[places], scale[places]).to_event(1), obs=y)
        stretch = jumps.cumsum(0)  # y is the sum of the changes since the last jump
        sums = (stretch[:, None] == stretch).tril().to(loc)[places]
        covariance = (sums * scale**2) @ sums.T
        return pyro.sample("y", dist.MultivariateNormal(sums @ loc, covariance))

    def chain(self, phi: Sites) -> Regimes:
        """The probabilities and rates that φ stands for."""
        centre = torch.tensor(self.data.statistics.centres, **self.data.like)
        noise = centre.new_tensor(self.data.statistics.noise)
        nearness = phi["pairs"] - (centre[:, None] - centre).abs() / phi["log_reach"].exp()
        arriving = (phi["arriving"] + phi["group_arriving"])[:, None] + nearness
        leaving = phi["log_rate"][:, None] + phi["leaving"] + phi["group_leaving"]
        return Regimes(
            shares=phi["log_shares"].softmax(-1),
            initial=(phi["initial"] + phi["group_initial"]).softmax(-1),
            origin=centre.new_tensor(self.data.statistics.origin),
            rates=leaving.exp()[..., None] * arriving.softmax(-1),
            centre=centre,
            width=phi["log_width"].exp().hypot(noise),
            noise=noise,
            late_speed=phi["log_late_speed"].exp(),
            tie=phi["log_tie"].exp(),
        )

    # The closed form, which sums over all paths.

    @property
    def closed_form(self) -> "Jumps":
        return self

    def log_evidence(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor:
        _check_power(power)
        return self.chain(phi).log_evidence(*in_order(batch, self.position))

    def condition(self, phis: Sites, context: Batch, power: Tensor) -> Filtered:
        _check_power(power)
        rows = in_order(context, self.position)
        with torch.no_grad():
            ahead, back = self.hypotheses.over(lambda phi: self.chain(phi).messages(*rows), phis)
        log_weights = power.new_zeros(len(ahead), len(power), 1)
        return Filtered(self, phis, context, log_weights, ahead, back, self.chain, self.position)

    # The settings.

    def __post_init__(self) -> None:
        check_count("position", self.position, least=0)
        check_count("centres", self.centres, least=2)
        check_count("groups", self.groups)

    def inspect(self, tasks: Tasks) -> DataSpec:
        schema = tasks.schema
        if type(self).prior is not Jumps.prior or type(self).likelihood is not Jumps.likelihood:
            raise ModelError(
                "The filter of Jumps is written for its own prior and likelihood. Put changed ones "
                "in a MetaModel, or override chain or hyper_prior."
            )
        if schema.y_shape or schema.classes or schema.image_shape:
            raise ModelError("Jumps takes rows of a table with one real target. Use GP or BNN.")
        if self.position >= tasks.x.shape[1]:
            raise InputError(
                f"position is {self.position}, but there are {tasks.x.shape[1]} encoded inputs. "
                "Give that of time, counting from 0."
            )
        rows = self.data.scaling.apply(
            Batch.of_inputs(tasks.x, tasks.covariates)._replace(y=tasks.y)
        )
        time, y = rows.x[:, self.position].numpy(), rows.y.numpy()
        order = np.lexsort((time, tasks.owners))
        time, y, within = time[order], y[order], np.diff(tasks.owners) == 0
        changes = (np.diff(y) != 0) & within
        levels = y[np.append(True, changes | ~within)]
        centres = np.quantile(levels, np.linspace(0, 1, self.centres), method="nearest")
        return self.data.with_statistics(
            centres=tuple(np.unique(centres).repeat(2).tolist()),  # of each regime
            origin=float(time.min()),
            noise=max(resolution(y) / math.sqrt(12), _LEAST_NOISE),
            rate=float((changes.sum() + 1) / (np.diff(time)[within].sum() + 1)),
        )

    def defaults(self, tasks: Tasks) -> Defaults:
        batch_size = max(2, round(_POINTS_A_STEP / tasks.sizes.mean()))
        return Defaults(
            (SVGD(particles=1),), steps=100, learning_rate=0.15, batch_size=batch_size, priors=8
        )

    def readable(self, phi: Sites) -> Sites:
        """Each group's share, and its rate of jumps from each regime, in standardised time."""
        regimes = self.chain(phi)
        found = {"share": regimes.shares, "rate": regimes.rates.sum(-1), "width": regimes.width}
        return found | {"late_speed": regimes.late_speed}


def resolution(y: np.ndarray) -> float:
    """The usual distance between neighbouring values, but for rare ones; 0 if there is only one."""
    values, counts = np.unique(y, return_counts=True)
    usual = values[counts >= _RARE * counts.mean()]
    distances = np.diff(usual if len(usual) > 1 else values)
    return float(np.median(distances)) if len(distances) else 0.0


def _check_power(power: Tensor) -> None:
    if not torch.allclose(power, torch.ones_like(power)):
        raise InputError("Jumps has no closed form for a tempered likelihood. Leave out beta=.")
