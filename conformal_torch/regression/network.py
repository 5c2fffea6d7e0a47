"""A small network that predicts the spread of residuals: seeded, and with outputs that are the same in any batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from conformal_torch.core.blocks import evenly_spaced, split_off_block
from conformal_torch.core.settings import positive_number, whole_number
from conformal_torch.core.state import State
from conformal_torch.regression.learned_state import LearnedState

Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps the network's outputs `[b, outputs]` and those rows' residuals `[b, m]` to one number."""

# BLAS adds in an order that depends on the batch and the threads. Order cannot matter if no sum is ever rounded, so
# activations are multiples of 2⁻²⁰ up to 2⁶, and a unit's weights add up to under 2²⁷ steps of their own grid. Every
# partial sum then fits float64's 53 bits.
_ACTIVATION_STEP = 2.0**-20
_LARGEST_ACTIVATION = 2.0**6
_WEIGHT_BITS = 26

_MEMBERS = 3  # Each holds out another third of the rows. Their mean gives smaller regions than one alone.
_WIDEST = 1024
_BATCH_ROWS = 256
_MOST_ROWS = 100_000
_FEWEST_ROWS = 20
_MOST_HELD_OUT = 2000
_STEPS_BETWEEN_CHECKS, _PATIENCE = 20, 120
_WEIGHT_DECAY = 0.1


@dataclass
class Training:
    """The settings of `train_network`."""

    hidden: int = 64
    max_steps: int = 1000
    learning_rate: float = 6e-3
    seed: int = 0

    def __post_init__(self) -> None:
        self.hidden = whole_number(self.hidden, "hidden", 1, _WIDEST)
        self.max_steps = whole_number(self.max_steps, "max_steps", 0)
        self.learning_rate = positive_number(self.learning_rate, "learning_rate")
        self.seed = whole_number(self.seed, "seed", 0)


@dataclass(frozen=True, eq=False)
class InputScaling(LearnedState):
    """Brings `[B, d]` inputs of any unit and skew to about unit size. All fields are `[d]`."""

    low: Tensor
    high: Tensor
    center: Tensor
    spread: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> Self:
        middle = len(inputs) // 2
        if inputs.is_cpu:  # With hundreds of features, torch's sort would take seconds.
            center = torch.from_numpy(np.partition(inputs.numpy().T.copy(), middle)[:, middle].copy())
        else:
            center = inputs.sort(dim=0).values[middle].clone()
        spread = (inputs - center).abs().mean(dim=0)
        return cls(inputs.amin(dim=0), inputs.amax(dim=0), center, spread.where(spread > 0, 1.0))

    def __call__(self, inputs: Tensor) -> Tensor:
        # Clamped, because a network that extrapolates a log scale gives absurd regions.
        return ((inputs.clamp(self.low, self.high) - self.center) / self.spread).asinh()


@dataclass(frozen=True, eq=False)
class Network(LearnedState, kind="network"):
    """A trained network with two ReLU layers. A row's outputs do not depend on its batch or on the thread count."""

    scaling: InputScaling
    weights: list[Tensor]
    biases: list[Tensor]

    @property
    def width(self) -> int:
        """The most values that one row has in any layer."""
        return max(max(weight.shape) for weight in self.weights)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Computes float64 `[B, outputs]` from float64 `[B, d]` on the network's device."""
        values = self.scaling(inputs)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = values.clamp(0 if layer else -_LARGEST_ACTIVATION, _LARGEST_ACTIVATION)
            values = (values.div_(_ACTIVATION_STEP).round_().mul_(_ACTIVATION_STEP) @ weight).add_(bias)
        return values

    def state(self) -> State:
        return {"scaling": self.scaling.state(), "weights": self.weights, "biases": self.biases}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(InputScaling(**state["scaling"]), state["weights"], state["biases"])


def network_inputs(preds: Tensor, features: Tensor | None) -> Tensor:
    """Joins the features and the predictions to `[B, d + m]`, because errors often grow with the value predicted."""
    return preds if features is None else torch.cat([features.double(), preds], dim=1)


def train_network(inputs: Tensor, residuals: Tensor, outputs: int, loss: Loss, training: Training) -> Network:
    """Trains the mean of a few networks on float64 `inputs` `[n, d]` and `residuals` `[n, m]` on their device.

    The outputs start at zero, and stay there unless training lowers `loss` on rows that are held out of it. Those
    are consecutive: among rows in time order, a random one has neighbours that a network can learn by heart. Training
    is in float64, which neither autocast nor TF32 touches, and draws nothing from the global random state.
    """
    with torch.inference_mode(False), torch.enable_grad(), _one_thread():
        generator = torch.Generator("cpu").manual_seed(training.seed)
        rows = _shuffled(len(inputs), generator)[:_MOST_ROWS].sort().values.to(inputs.device)
        inputs, residuals = inputs[rows], residuals[rows]
        scaling = InputScaling.of(inputs)
        inputs, layers = scaling(inputs), _Layers([inputs.shape[1], training.hidden, training.hidden, outputs])
        members = []
        for block in range(_MEMBERS):
            parameters = layers.initial(generator).to(inputs.device)
            if len(inputs) >= _FEWEST_ROWS:
                kept, held_out = (part.to(inputs.device) for part in split_off_block(len(inputs), block, _MEMBERS))
                held_out = evenly_spaced(held_out, _MOST_HELD_OUT)
                examples = (inputs[kept], residuals[kept]), (inputs[held_out], residuals[held_out])
                parameters = _train_member(layers, parameters, *examples, loss, training, generator)
            members.append(layers.split(parameters))
        return _mean_network(scaling, members)


def _mean_network(scaling: InputScaling, members: list[tuple[list[Tensor], list[Tensor]]]) -> Network:
    """Builds one wide network whose outputs are the mean of the members', given as their weights and biases."""
    first, second, last = zip(*(weights for weights, _ in members), strict=True)
    *hidden_biases, last_biases = zip(*(biases for _, biases in members), strict=True)
    weights = [torch.cat(first, dim=1), torch.block_diag(*second), torch.cat(last) / len(members)]
    biases = [*(torch.cat(layer) for layer in hidden_biases), torch.stack(last_biases).mean(dim=0)]
    return Network(scaling, [_on_grid(weight) for weight in weights], biases)


def _shuffled(n: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(n, generator=generator, device="cpu")


class _Layers:
    """Reads one flat vector as the weights and biases of layers, so that an optimiser step is a few operations."""

    def __init__(self, widths: list[int]) -> None:
        self.shapes = list(pairwise(widths))
        self.sizes = [rows * columns for rows, columns in self.shapes] + widths[1:]
        self.n_weights = sum(self.sizes[: len(self.shapes)])

    def split(self, parameters: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        parts, layers = parameters.split(self.sizes), len(self.shapes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=False)], list(parts[layers:])

    def initial(self, generator: torch.Generator) -> Tensor:
        parameters = torch.zeros(sum(self.sizes), dtype=torch.float64, device="cpu")
        for weight in self.split(parameters)[0][:-1]:
            weight.uniform_(-(len(weight) ** -0.5), len(weight) ** -0.5, generator=generator)
        return parameters

    def forward(self, parameters: Tensor, values: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(*self.split(parameters), strict=True)):
            values = torch.addmm(bias, hardtanh(values, 0, _LARGEST_ACTIVATION) if layer else values, weight)
        return values


def _train_member(
    layers: _Layers,
    parameters: Tensor,
    kept: tuple[Tensor, Tensor],
    held_out: tuple[Tensor, Tensor],
    loss: Loss,
    training: Training,
    generator: torch.Generator,
) -> Tensor:
    """Trains one network, and returns the running average of its parameters where the held-out loss was lowest."""
    inputs, residuals = kept
    batch_rows = min(_BATCH_ROWS, len(inputs))
    optimiser, average = _AdamW(parameters, layers.n_weights, training.learning_rate), parameters.clone()
    best, best_loss, best_step = average, math.inf, 0
    for step in range(training.max_steps + 1):
        if step % _STEPS_BETWEEN_CHECKS == 0 or step == training.max_steps:
            held_out_loss = float(loss(layers.forward(average, held_out[0]), held_out[1]))
            if not math.isfinite(held_out_loss) or not average.isfinite().all():
                raise ValueError(
                    f"the network's fit diverged by step {step}: look for extreme values in the fitting rows, or "
                    f"lower learning_rate from {training.learning_rate:g}"
                )
            if held_out_loss < best_loss:
                best, best_loss, best_step = average, held_out_loss, step
            if step - best_step >= _PATIENCE or step == training.max_steps:
                break
        rows = torch.randint(len(inputs), (batch_rows,), generator=generator, device="cpu").to(inputs.device)
        tracked = parameters.detach().requires_grad_()
        outputs = layers.forward(tracked, inputs.index_select(0, rows))
        (gradient,) = torch.autograd.grad(loss(outputs, residuals.index_select(0, rows)), tracked)
        optimiser.step(gradient / gradient.norm().clamp(min=1))
        average = average.lerp(parameters, max(0.02, 4 / (step + 5)))
    return best


class _AdamW:
    """AdamW on one vector. `torch.optim` would import the compiler, which takes longer than most of these fits."""

    def __init__(self, parameters: Tensor, n_decayed: int, learning_rate: float) -> None:
        self.parameters, self.decayed, self.learning_rate = parameters, parameters[:n_decayed], learning_rate
        self.mean, self.square, self.steps = torch.zeros_like(parameters), torch.zeros_like(parameters), 0

    def step(self, gradient: Tensor) -> None:
        self.steps += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square(), 0.001)
        size = (self.square / (1 - 0.999**self.steps)).sqrt_().add_(1e-8)
        self.decayed.mul_(1 - self.learning_rate * _WEIGHT_DECAY)
        self.parameters.addcdiv_(self.mean, size, value=-self.learning_rate / (1 - 0.9**self.steps))


def _on_grid(weight: Tensor) -> Tensor:
    """Rounds each unit's weights to a power of two, at about 2⁻²⁶ of their total size."""
    totals = weight.abs().sum(dim=0).tolist()
    step = weight.new_tensor([math.ldexp(1, max(math.frexp(total)[1], -100) - _WEIGHT_BITS) for total in totals])
    return (weight / step).round() * step


@contextmanager
def _one_thread() -> Iterator[None]:
    # Matrices this small gain nothing from threads, and a seed then gives one fit whatever the thread count.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
