"""The members' models, written from the reading of a table."""

import math
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from ..families import kernels
from ..families.additive import Additive, Factor, Scaled, Serial, Varying
from ..families.terms import Basis, Curve, Line, Shocks, Term, Trend, Walk, Wave
from ..families.transformed import AdditiveGP, Logarithm, TransformedGP
from ..families.unseen import Beyond, Future
from .inputs import Input
from .reading import Reading
from .time import usual_step

Terms = tuple[Term, ...]

# The site that holds the coefficients of each part whose scales are learned.
SITES = {
    "mean": "mean.coefficients",
    "noise": "log_noise.coefficients",
    "amplitude": "kernel.log_amplitude.coefficients",
    "factor": "kernel.factor.coefficients",
}
_WIDEST_TO_CROSS = 6
_HARMONICS = 4
_MOST_KNOTS = {"trend": 16, "walk": 48, "dates": 160}
_MEMORY = 1.5  # of the shared trend, in standard deviations of time


@dataclass(frozen=True)
class Formula:
    """The terms of each part of an additive mixed model.

    Attributes:
        varying: those with a coefficient for each task.
        factor: one shape, of which each task has its own multiple. It correlates the coefficients.
        noise, amplitude: the logarithms of the noise, and of the size of a task's departures.
        smooth: positions of inputs in which tasks depart smoothly, besides the axis.
        task_scale: as in `GP`. It gives heavy tails, but lets the quiet tasks decide the mean.
        is_multiplicative: whether an amount keeps near its logarithm, or learns its knee.
    """

    reading: Reading
    mean: Terms
    varying: Terms
    factor: Terms = ()
    noise: Terms = ()
    amplitude: Terms = ()
    smooth: tuple[int, ...] = ()
    task_scale: bool = False
    is_multiplicative: bool = True

    def model(self, last: float | None = None) -> AdditiveGP:
        """The Pyro model, for a mean that is learned from the times up to `last`, or from all."""
        model = self.within_range()
        return replace(model, kernel=sum(self.unseen(last), model.kernel))

    def within_range(self) -> AdditiveGP:
        """The same on the training rows, where `unseen` adds nothing."""
        kernel: kernels.Kernel = Varying(self.varying, tied=True)
        if axis := self.reading.axis:
            kernel += Serial(axis.position, float(axis.values.min()), local_trend=True)
        if self.smooth:
            kernel += kernels.Columns(kernels.SquaredExponential(amplitude=0.1), self.smooth)
        if self.factor:
            kernel += Factor(Additive(self.factor))
        kernel = Scaled(kernel, Additive(self.amplitude)) if self.amplitude else kernel
        target = self.reading.target
        return AdditiveGP(
            Additive(self.mean),
            kernel,
            target.multiplicative if self.is_multiplicative else target.likelihood,
            network=None,
            log_noise=_additive(self.noise),
            task_scale=self.task_scale,
            logarithms=_logarithms(self.reading),
        )

    def unseen(self, last: float | None = None) -> list[kernels.Kernel]:
        """What the mean may do outside the inputs' range, judged by what it does inside."""
        reading, axis = self.reading, self.reading.axis
        alone = [(term.bases[0], term.scale) for term in self.mean if len(term.bases) == 1]

        def scale(kind: type[Line | Curve | Walk | Trend | Shocks], each: Input) -> float:
            own = (
                s
                for basis, s in alone
                if isinstance(basis, kind) and basis.position == each.position
            )
            return math.hypot(*own)

        found: list[kernels.Kernel] = []
        if axis and reading.is_even:
            last = float(axis.values.max()) if last is None else last
            walk, trend, shocks = (scale(kind, axis) for kind in (Walk, Trend, Shocks))
            step = usual_step(axis.values)
            found.append(Future(axis.position, last, step, walk, trend, _MEMORY, shocks))
        ranges = [
            (
                each.position,
                float(each.values.min()),
                math.inf if each is axis and reading.is_even else float(each.values.max()),
                math.hypot(scale(Line, each) / 4, scale(Curve, each), scale(Trend, each)),
            )
            for each in reading.inputs
            if each.distinct and not each.is_covariate
        ]
        return [*found, Beyond(*zip(*ranges, strict=True))] if ranges else found


def mixed(reading: Reading) -> Formula:
    """Fixed lines, a course in time, a varying intercept and slope, and serial correlation."""
    mean = _lines(reading)
    if not (axis := reading.axis):
        return Formula(reading, tuple(mean), (_constant(0.35),))
    mean += _course(reading, axis)
    mean += [_crossed(_line(axis), each) for each in _crossable(reading) if each.is_covariate]
    varying, factor = (_constant(0.35), _line(axis, 0.1)), (_constant(0.3), _line(axis, 0.15))
    return Formula(reading, tuple(mean), varying, factor)


def additive(reading: Reading) -> Formula:
    """Curves and interactions, slopes that vary, and noise and spread that follow the inputs."""
    axis, detailed = reading.axis, reading.detailed
    rows = [each for each in detailed if not each.is_covariate]
    narrow = [each for each in rows if each.column.width <= _WIDEST_TO_CROSS]
    mean = _lines(reading)
    numbers = [each for each in rows if each.distinct > 4]
    is_surface = len(numbers) > 1 and not reading.is_time
    pair = numbers if is_surface and len(numbers) == 2 else []
    for each in detailed:
        if each is axis:
            mean += _course(reading, each)
        else:
            mean += _curves(each, 0.4, detail=True) if each in pair else _curves(each, 0.15)
    mean += [_crossed(_line(a), b, 0.05) for a, b in combinations(_crossable(reading), 2)]
    if axis:
        for each in _crossable(reading):
            bent = _curves(axis, 0.1) if axis.distinct > 4 else []
            mean += [_crossed(term, each) for term in (_line(axis), *bent)]
    if pair:
        mean += _surface(*pair)

    def along(scale: float) -> list[Term]:
        return _curves(axis, scale) if axis else []

    formula = Formula(
        reading,
        tuple(mean),
        varying=(_constant(0.35), *(_line(i, 0.1 if i is axis else 0.1 / len(rows)) for i in rows)),
        factor=(_constant(0.3), *(_line(each, 0.15) for each in narrow), *along(0.1)),
        noise=(*(_bounded(each, 0.2) for each in detailed), *along(0.3)),
        amplitude=(*(_bounded(each, 0.2) for each in narrow), *along(0.3)),
        smooth=tuple(each.position for each in numbers) * is_surface,
        is_multiplicative=False,
    )
    return _with_cycles(formula)


def scaled(reading: Reading) -> Formula:
    """`mixed`, with a noise and a spread that follow the inputs and differ between tasks."""
    rich = additive(reading)
    return replace(periodic(reading), noise=rich.noise, amplitude=rich.amplitude, task_scale=True)


def periodic(reading: Reading) -> Formula:
    """`mixed`, with the cycles."""
    return _with_cycles(mixed(reading))


def network(reading: Reading) -> TransformedGP:
    """The default `GP`, on the same scales as the others."""
    return TransformedGP(likelihood=reading.target.likelihood, logarithms=_logarithms(reading))


# The simplest that suits the table comes first and the dearest last, which a time budget cuts.
FORMULAS = {"periodic": periodic, "mixed": mixed, "scaled": scaled, "additive": additive}


def _course(reading: Reading, axis: Input) -> list[Term]:
    """What all tasks share along the axis: in even time a process, and otherwise a curve."""
    values = np.unique(axis.values)
    is_shared = reading.is_time and 3 * len(values) <= len(axis.values)

    def knots(name: str) -> tuple[float, ...]:
        count = min(len(values), _MOST_KNOTS[name])
        if is_shared and count == len(values):
            return tuple(values.tolist())
        return tuple(np.linspace(values[0], values[-1], count).tolist())

    bases: dict[str, tuple[Basis, float]] = {}
    if reading.is_even:
        bases["trend"] = Trend(axis.position, knots("trend"), _MEMORY), 0.2
        bases["walk"] = Walk(axis.position, knots("walk")), 0.1
    if is_shared and len(values) > 3:
        bases["dates"] = Shocks(axis.position, knots("dates")), 0.03
    terms = [Term(f"{name}({axis.name})", (b,), scale) for name, (b, scale) in bases.items()]
    return terms if reading.is_even else terms + _curves(axis, 0.4, detail=True)


def _with_cycles(formula: Formula) -> Formula:
    """Cycles that all tasks share, in place of any fine curve, and each task's own."""
    reading, axis = formula.reading, formula.reading.axis
    if not (axis and reading.cycles):
        return formula
    step = usual_step(axis.values)

    def season(scale: float) -> Terms:
        waves = tuple(
            Term(f"{name}{k}({axis.name})", (Wave(axis.position, period / k),), scale / k**1.5)
            for name, period in reading.cycles
            for k in range(1, _HARMONICS + 1)
            if k == 1 or period / k > 1.9 * step
        )
        months = reading.months
        return waves + ((Term(f"month({axis.name})", (months,), scale / 8),) if months else ())

    broad = tuple(term for term in formula.mean if term.name != f"detail({axis.name})")
    return replace(formula, mean=broad + season(0.4), varying=formula.varying + season(0.05))


def _logarithms(reading: Reading) -> tuple[Logarithm, ...]:
    return tuple(each.logarithm for each in reading.inputs if each.logarithm)


def _additive(terms: Terms) -> Additive | None:
    return Additive(terms) if terms else None


def _constant(scale: float) -> Term:
    return Term("1", (), scale)


def _line(each: Input, scale: float = 1.0) -> Term:
    return Term(each.name, (each.line,), scale)


def _bounded(each: Input, scale: float) -> Term:
    """A line that levels off, since the exponential of a plain one soon leaves all reason."""
    if each.distinct < 3:
        return _line(each, scale)
    return Term(f"rank({each.name})", (each.curve(1, 1),), 1.5 * scale)


def _lines(reading: Reading) -> list[Term]:
    """A constant, and a line in each input, both with and without any logarithm.

    Under a logarithmic link, a line in an input with a long tail would explode there.
    """
    is_logarithmic = reading.target.kind in ("positive", "hurdle", "count")
    twice = [each for each in reading.inputs if each.logarithm and not is_logarithmic]
    plain = [Term(each.column.name, (basis,), 0.2) for each in twice if (basis := each.plain)]
    return [_constant(1.5), *(_line(each, 0.7) for each in reading.inputs), *plain]


def _curves(each: Input, scale: float, detail: bool = False) -> list[Term]:
    """Broad bends and, with their own scale, fine ones: as many as the distinct values allow."""
    spare = each.distinct - 2
    terms = []
    if spare > 0:
        terms.append(Term(f"curve({each.name})", (each.curve(1, min(spare + 1, 3)),), scale))
    if detail and spare > 3:
        terms.append(Term(f"detail({each.name})", (each.curve(4, min(spare + 1, 13)),), scale / 6))
    return terms


def _surface(first: Input, second: Input) -> list[Term]:
    """The products of two inputs' curves, with a scale for each mix of broad and fine."""
    bands = {"curve": (1, 3, 1.0), "detail": (4, 8, 0.2)}
    return [
        Term(
            f"{a}({first.name}):{b}({second.name})",
            (first.curve(*bands[a][:2]), second.curve(*bands[b][:2])),
            0.2 * bands[a][2] * bands[b][2],
        )
        for a in bands
        for b in bands
    ]


def _crossed(term: Term, other: Input, scale: float = 0.1) -> Term:
    return Term(f"{term.name}:{other.name}", (*term.bases, other.line), scale)


def _crossable(reading: Reading) -> list[Input]:
    others = (each for each in reading.detailed if each is not reading.axis)
    return [each for each in others if each.column.width <= _WIDEST_TO_CROSS]
