"""The members' models, written from the reading of a table."""

from dataclasses import dataclass, replace

from ..families import kernels
from ..families.additive import Additive, Factor, Scaled, Serial, Varying
from ..families.terms import Term, Wave
from ..families.transformed import AdditiveGP, Logarithm, TransformedGP
from ..likelihoods import Likelihood
from .inputs import Input
from .reading import Reading

Terms = tuple[Term, ...]

# The site that holds the coefficients of each part whose scales are learned.
SITES = {
    "mean": "mean.coefficients",
    "noise": "log_noise.coefficients",
    "amplitude": "kernel.log_amplitude.coefficients",
    "factor": "kernel.factor.coefficients",
    "clock": "kernel.serial.clock.coefficients",
}
_WIDEST_TO_CROSS = 6
_HARMONICS = 4


@dataclass(frozen=True)
class Formula:
    """The terms of each part of an additive mixed model.

    Attributes:
        varying: those with a coefficient for each task.
        factor: one shape, of which each task has its own multiple. It correlates the coefficients.
        noise, amplitude: the logarithms of the noise, and of the size of a task's departures.
        clock: how the speed of serial departures changes.
        smooth: positions of inputs in which tasks depart smoothly, besides the axis.
        task_scale: as in `GP`. It gives heavy tails, but lets the quiet tasks decide the mean.
    """

    reading: Reading
    likelihood: Likelihood
    mean: Terms
    varying: Terms
    factor: Terms = ()
    noise: Terms = ()
    amplitude: Terms = ()
    clock: Terms = ()
    smooth: tuple[int, ...] = ()
    task_scale: bool = False

    def model(self) -> AdditiveGP:
        """The Pyro model."""
        kernel: kernels.Kernel = Varying(self.varying)
        if axis := self.reading.axis:
            kernel += Serial(axis.position, float(axis.values.min()), _additive(self.clock))
        if self.smooth:
            kernel += kernels.Columns(kernels.SquaredExponential(amplitude=0.1), self.smooth)
        if self.factor:
            kernel += Factor(Additive(self.factor))
        if self.amplitude:
            kernel = Scaled(kernel, Additive(self.amplitude))
        return AdditiveGP(
            Additive(self.mean),
            kernel,
            self.likelihood,
            network=None,
            log_noise=_additive(self.noise),
            task_scale=self.task_scale,
            logarithms=_logarithms(self.reading),
        )


def mixed(reading: Reading) -> Formula:
    """Fixed lines, a curve along the axis, a varying intercept and slope, serial correlation."""
    mean = [_constant(1.5), *(_line(each, 0.7) for each in reading.inputs)]
    if not (axis := reading.axis):
        return Formula(reading, reading.target.multiplicative, tuple(mean), (_constant(0.35),))
    mean += _curves(axis, 0.4, detail=True)
    mean += [_crossed(_line(axis), each) for each in _crossable(reading) if each.is_covariate]
    varying, factor = (_constant(0.35), _line(axis, 0.1)), (_constant(0.3), _line(axis, 0.15))
    return Formula(reading, reading.target.multiplicative, tuple(mean), varying, factor)


def additive(reading: Reading) -> Formula:
    """Curves and interactions, slopes that vary, and noise and spread that follow the inputs."""
    axis, detailed = reading.axis, reading.detailed
    rows = [each for each in detailed if not each.is_covariate]
    narrow = [each for each in rows if each.column.width <= _WIDEST_TO_CROSS]
    mean = [_constant(1.5), *(_line(each, 0.7) for each in reading.inputs)]
    numbers = [each for each in rows if each.distinct > 4]
    is_surface = len(numbers) > 1 and not reading.is_time
    pair = numbers if is_surface and len(numbers) == 2 else []
    for each in detailed:
        mean += _curves(each, 0.4, detail=True) if each in (axis, *pair) else _curves(each, 0.15)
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
        reading.target.likelihood,
        tuple(mean),
        varying=(_constant(0.35), *(_line(i, 0.1 if i is axis else 0.1 / len(rows)) for i in rows)),
        factor=(_constant(0.3), *(_line(each, 0.15) for each in narrow), *along(0.1)),
        noise=(*(_line(each, 0.2) for each in detailed), *along(0.3)),
        amplitude=(*(_line(each, 0.2) for each in narrow), *along(0.3)),
        clock=tuple(along(0.25)) if axis and axis.distinct > 3 else (),
        smooth=tuple(each.position for each in numbers) * is_surface,
    )
    return _with_cycle(formula)


def scaled(reading: Reading) -> Formula:
    """`mixed`, with a noise and a spread that follow the inputs and differ between tasks."""
    rich = additive(reading)
    return replace(periodic(reading), noise=rich.noise, amplitude=rich.amplitude, task_scale=True)


def periodic(reading: Reading) -> Formula:
    """`mixed`, with the cycle."""
    return _with_cycle(mixed(reading))


def network(reading: Reading) -> TransformedGP:
    """The default `GP`, on the same scales as the others."""
    return TransformedGP(likelihood=reading.target.likelihood, logarithms=_logarithms(reading))


def _with_cycle(formula: Formula) -> Formula:
    """If there is a period: a common cycle in place of the fine curve, and one for each task."""
    axis, period = formula.reading.axis, formula.reading.period
    if not (axis and period):
        return formula

    def waves(scale: float) -> Terms:
        return tuple(
            Term(f"wave{k}({axis.name})", (Wave(axis.position, period / k),), scale / k**2)
            for k in range(1, _HARMONICS + 1)
        )

    broad = tuple(term for term in formula.mean if term.name != f"detail({axis.name})")
    return replace(formula, mean=broad + waves(0.5), varying=formula.varying + waves(0.1))


def _logarithms(reading: Reading) -> tuple[Logarithm, ...]:
    return tuple(each.logarithm for each in reading.inputs if each.logarithm)


def _additive(terms: Terms) -> Additive | None:
    return Additive(terms) if terms else None


def _constant(scale: float) -> Term:
    return Term("1", (), scale)


def _line(each: Input, scale: float = 1.0) -> Term:
    return Term(each.name, (each.line,), scale)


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


def _crossed(term: Term, other: Input) -> Term:
    return Term(f"{term.name}:{other.name}", (*term.bases, other.line), 0.1)


def _crossable(reading: Reading) -> list[Input]:
    others = (each for each in reading.detailed if each is not reading.axis)
    return [each for each in others if each.column.width <= _WIDEST_TO_CROSS]
