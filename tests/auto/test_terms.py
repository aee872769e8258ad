"""The terms and kernels of time, each against the process that it stands for."""

import numpy as np
import pandas as pd
import torch

from pyro_pacoh.families import kernels
from pyro_pacoh.families.additive import Serial, Varying
from pyro_pacoh.families.terms import Line, Months, Shocks, Term, Trend, Walk
from pyro_pacoh.families.transformed import Logarithm
from pyro_pacoh.families.unseen import Beyond, Future


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def covariance(kernel, x, **values):
    points = kernels.Points(x, x[:, :0])
    return kernel({name: column(*each)[:, 0] for name, each in values.items()}, points, points)


def test_a_walk_has_the_covariance_of_brownian_motion_at_its_knots():
    time = column(1.0, 1.5, 4.0, 4.25)
    basis = Walk(0, tuple(time[:, 0].tolist()))(time)
    np.testing.assert_allclose(basis @ basis.T, torch.minimum(time, time.T) - 1)


def test_shocks_are_indicators_that_vanish_outside():
    basis = Shocks(0, (1.0, 2.0, 4.0))(column(1.0, 2.0, 4.0, 3.0, 6.0, -5.0))
    np.testing.assert_allclose(basis, [*np.eye(3), [0, 0.5, 0.5], [0, 0, 0], [0, 0, 0]])


def test_the_future_is_what_the_terms_would_give_if_their_knots_went_on():
    time, fine = column(0.0, 2.0, 2.5, 3.0, 7.0), tuple(np.linspace(2, 7, 2001).tolist())
    parts = [
        0.3 * Walk(0, fine)(time),
        0.7 * Trend(0, fine, memory=1.5)(time),
        0.2 * Shocks(0, tuple(np.arange(2.5, 7.5, 0.5).tolist()))(time),
    ]
    future = Future(0, last=2.0, step=0.5, walk=0.3, trend=0.7, memory=1.5, shocks=0.2)
    expected = sum(part @ part.T for part in parts)
    np.testing.assert_allclose(covariance(future, time), expected, rtol=1e-5, atol=1e-12)


def test_the_variance_grows_only_outside_the_range():
    found = covariance(Beyond((0,), (-1.0,), (2.0,), (0.5,)), column(-3.0, 0.0, 2.0, 6.0))
    np.testing.assert_allclose(found, np.diag([1.0, 0, 0, 4.0]))


def test_months_are_those_of_the_calendar():
    dates = pd.date_range("1960-01-01", "2040-12-31")
    days = (dates - pd.Timestamp("2000-01-01")).days.to_numpy()
    found = Months(0, origin=100.0, unit=7.3)(column(*(days - 100) / 7.3))
    np.testing.assert_array_equal(found, np.eye(12)[dates.month - 1])


def test_a_local_trend_is_a_matern_process():
    time = column(0.5, 1.0, 3.0)
    serial = Serial(0, 0.0, local_trend=True)
    found = covariance(serial, time, amplitude=(0, 0.5, 0), lengthscale=(1, 2))
    expected = covariance(kernels.Matern(1.5), time, amplitude=[0.5], lengthscale=[2 * 3**0.5])
    np.testing.assert_allclose(found, expected)


def test_tied_coefficients_share_a_spread():
    terms, x = (Term("1", (), 1.0), Term("arm", (Line(0, 3),), 1.0)), torch.eye(3).double()
    found = covariance(Varying(terms, tied=True), x, amplitude=(2, 3))
    np.testing.assert_allclose(found, 4 + 9 * np.eye(3))


def test_a_logarithm_goes_on_as_its_tangent():
    log = Logarithm(0, offset=0.0, least=5.0, centre=0.0, spread=1.0, slope=0.2)
    np.testing.assert_allclose(
        log(column(-5, 0, 5, 50))[:, 0], np.log([5, 5, 5, 50]) - [2, 1, 0, 0]
    )
