import contextlib

import pytest
import torch
from torch.nn.functional import mse_loss

from conformal_torch.regression.network import Network, Training, train_network


def trained(width=3, **settings):
    inputs = torch.randn(300, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return train_network(inputs, inputs[:, :1].abs(), 1, mse_loss, Training(**{"max_steps": 40} | settings)), inputs


def test_it_learns_a_nonlinear_function():
    network, inputs = trained(max_steps=200)
    assert mse_loss(network(inputs), inputs[:, :1].abs()) < 0.02  # The variance is 0.36.


def test_sums_are_exact_so_their_order_cannot_matter():
    network, inputs = trained(width=700, max_steps=0)
    network = Network(network.scaling, network.weights[:1], network.biases[:1])
    steps = (network.scaling(inputs) * 2**20).round().long()
    weights = (network.weights[0] * 2**22).long()
    assert torch.equal(weights.double(), network.weights[0] * 2**22)
    assert torch.equal(network(inputs), (steps @ weights).double() * 2.0**-42)


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu"), contextlib.nullcontext]
)
def test_a_seed_gives_one_fit_and_leaves_global_state_alone(context):
    expected, inputs = trained()
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]), context():
        torch.manual_seed(5)
        state = torch.get_rng_state()
        torch.set_num_threads(3)
        try:
            outputs = trained()[0](inputs)
            assert torch.get_num_threads() == 3
        finally:
            torch.set_num_threads(threads)
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(outputs, expected(inputs))
    assert not outputs.requires_grad


def test_another_seed_gives_another_fit():
    (first, inputs), (second, _) = trained(), trained(seed=1)
    assert not torch.equal(first(inputs), second(inputs))


def test_inputs_beyond_the_fitted_range_count_as_its_edge():
    network, inputs = trained()
    assert torch.equal(network(torch.full((1, 3), 1e30).double()), network(inputs.amax(dim=0, keepdim=True)))


def test_training_stops_soon_when_there_is_nothing_to_learn():
    inputs, noise = torch.randn(2, 300, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    losses = []
    network = train_network(inputs, noise, 5, lambda *pair: losses.append(mse_loss(*pair)) or losses[-1], Training())
    assert len(losses) < 3 * 200  # Three members, each allowed 1,000 steps.
    assert network(inputs).abs().mean() < 0.1


def test_rows_in_time_order_are_not_learned_by_heart():
    # Inputs and residuals drift slowly and independently, so a row's neighbours in time give its residual away.
    generator = torch.Generator().manual_seed(0)
    inputs, residuals = (
        torch.randn(40, 9, generator=generator, dtype=torch.float64).repeat_interleave(15, 0).split(8, 1)
    )
    order = torch.randperm(600, generator=generator)
    in_order, shuffled = (
        train_network(inputs[rows], residuals[rows], 1, mse_loss, Training(max_steps=120))
        for rows in (slice(None), order)
    )
    assert in_order(inputs).square().mean() < 0.3 * shuffled(inputs).square().mean()
