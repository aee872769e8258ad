"""A user's own module: how it is cut, and what is refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import pyro_pacoh as pacoh
from pyro_pacoh import BNN, InputError, ModelError
from pyro_pacoh.runtime.tracing import RunTypical
from tests.bnn.support import bound, fit, make_tasks

pytestmark = pytest.mark.filterwarnings("ignore:The evidence rests")


class Residual(nn.Module):
    def __init__(self, finish=lambda f: f[:, 0]):
        super().__init__()
        self.out, self.inner, self.finish = nn.Linear(2, 1, bias=False), nn.Linear(2, 2), finish

    def forward(self, x):
        return self.finish(self.out(x + self.inner(x).tanh()))


def stack(*middle):
    return nn.Sequential(nn.Linear(2, 4), *middle, nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1))


def tied():
    layer = nn.Linear(4, 4)
    return stack(layer, nn.Tanh(), layer)


@pytest.mark.parametrize(
    ("module", "adapt", "head", "own"),
    [
        (stack(), "head", ["3.weight", "3.bias"], 5),
        (stack(), ["2", "3"], ["3.weight", "3.bias"], 25),
        (stack(), "*.bias", [], 9),
        (nn.Linear(2, 1), "head", ["weight", "bias"], 3),
        (Residual(), "head", ["out.weight"], 2),
        (Residual(torch.tanh), "all", [], 8),
        (tied(), "all", ["6.weight", "6.bias"], 57),
        (tied(), "1", [], 20),
    ],
)
def test_the_stages_compute_what_the_module_does(module, adapt, head, own):
    model, phi, batch = bound(BNN(module, adapt=adapt), make_tasks())
    assert (model.net.head_names, len(phi["loc"])) == (head, own)
    reference, shared = copy.deepcopy(module).double(), model.shared(phi)
    weights = model.net.shared.named(shared) | model.named_weights(phi["loc"])
    for name, value in reference.named_parameters():
        value.data = weights[name].detach()
    x = batch.x[2]
    drawn = RunTypical().call(model.prior, phi, x)  # at the mean of the weights
    torch.testing.assert_close(drawn.f, reference(x).view(-1))


@pytest.mark.parametrize("adapt", ["head", "all"])
def test_batch_norm_dropout_and_frozen_layers(adapt, tmp_path):
    def build():
        module = stack(nn.BatchNorm1d(4), nn.Dropout(0.5))
        module[0].requires_grad_(False)
        module(torch.randn(20, 2))  # moves the running statistics
        return module

    module, tasks = build(), make_tasks()
    before = copy.deepcopy(module.state_dict())
    posterior = fit(BNN(module, adapt=adapt), tasks)
    assert module.training
    assert [p.requires_grad for p in module.parameters()] == [False] * 2 + [True] * 6
    assert all(p.grad is None for p in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    net = posterior.model.net
    assert "0.weight" not in net.shared.shapes | net.own.shapes

    task, x = posterior.adapt(*tasks[1]), tasks[2].x
    expected = task.predict(x).mean
    assert task.predict(x[:1]).mean == pytest.approx(expected[:1], abs=1e-5)

    posterior.save(tmp_path / "prior.pacoh")
    with pytest.raises(ModelError, match="Pass that model again"):
        pacoh.load(tmp_path / "prior.pacoh")
    with pytest.raises(ModelError, match="Pass the network that was fitted"):
        pacoh.load(tmp_path / "prior.pacoh", model=BNN(stack(), adapt=adapt))
    loaded = pacoh.load(tmp_path / "prior.pacoh", model=BNN(build(), adapt=adapt))
    assert np.array_equal(loaded.adapt(*tasks[1]).predict(x).mean, expected)


def test_shared_layers_run_once_in_an_adaptation():
    calls = []
    module, tasks = stack(), make_tasks()
    module[0].register_forward_hook(lambda *_: calls.append(1))
    posterior = fit(BNN(module, adapt=["2", "3"]), tasks, method="map")
    calls.clear()
    posterior.adapt(*tasks[2], method=pacoh.Optimised(pacoh.SVGD(3), steps=5))
    assert len(calls) == 1


class AlwaysDropping(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": stack(nn.BatchNorm1d(4, track_running_stats=False))}, "other points"),
        ({"network": stack(AlwaysDropping())}, "on chance"),
        ({"network": nn.Linear(2, 3)}, r"shape \(3, 1\).*returned shape \(3, 3\)"),
        ({"network": nn.Linear(5, 1)}, r"given x of shape \(3, 2\)"),
        ({"network": Residual(torch.tanh)}, "no head"),
        ({"network": stack().requires_grad_(False)}, "no parameter to learn"),
        ({"network": stack(), "adapt": "top"}, "'top', which matches no"),
        ({"network": pacoh.ConvNet()}, "needs images"),
    ],
)
def test_a_network_that_cannot_work_is_refused(options, message):
    with pytest.raises(ModelError, match=message):
        fit(BNN(**options), make_tasks())


@pytest.mark.parametrize(
    "options",
    [{"network": pacoh.MLP}, {"likelihood": "poisson"}, {"adapt": []}, {"weight_scale": 0}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        BNN(**options)


def test_the_convolutional_network_sees_a_mark_alike_anywhere_and_misses_no_corner():
    images = torch.zeros(4, 1, 56, 56)
    images[1, 0, 24, 24] = images[2, 0, 32, 24] = images[3, 0, 55, 55] = 1.0
    tasks = pacoh.Tasks.from_arrays([(images, ["a", "b"] * 2)])
    network = BNN(pacoh.ConvNet((4, 4, 16))).bind(tasks).net
    blank, mark, moved, corner = network.features(network.shared.start, images)
    torch.testing.assert_close(mark, moved, atol=1e-4, rtol=0)
    assert min((mark - blank).norm(), (corner - blank).norm()) > 0.01
