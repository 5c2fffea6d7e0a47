"""From held-out outputs and training labels to a `JointModel`, in four stages.

1. A scale and a shift of the logits.
2. A logistic regression of each label on its features, good enough to sample plausible combinations from.
3. The joint model, fitted to prefer each row's true combination to those samples. See terms.py and stacking.py.
4. A regression of each row's normaliser, as the samples estimate it, on what is cheap to compute.

Each stage has a prior centred on `InteractionScore()`, which is what remains when there are few rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from conformal_torch.labelsets.learned._catalogue import LOGIT, ONE
from conformal_torch.labelsets.learned.choices import Choices, Prior, fit_weights, product, refuse_divergence
from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.learned.joint import Contrasts, JointFit
from conformal_torch.labelsets.learned.model import JointModel, RowModel
from conformal_torch.labelsets.learned.sampling import IndependentDraws, draw_cells, entry_rates
from conformal_torch.labelsets.learned.stacking import MAX_STACKED
from conformal_torch.labelsets.learned.statistics import LabelStatistics
from conformal_torch.labelsets.learned.terms import Terms, Weights

MAX_ROWS = 10_000
"""Weights are fitted on at most this many rows. All rows count towards the label statistics."""
_MAX_CELLS = 40_000_000
_MAX_SAMPLED_PAIRS = 30_000_000
_LEAST_ROWS = 200

_DRAWS, _LEAST_DRAWS = 48, 12  # A row gets this many from the catalogue, and as many from independent labels.
_FOLDS = 4
_CELLS_AT_ONCE = 1 << 20

_USUAL_LOGIT, _LARGEST_LOGIT = 5.0, 5000.0  # These bound the size of a true label's logit.
_FEW_ROWS = 20
_NORMALISER_RIDGE = 10.0


@dataclass(frozen=True)
class _Fold:
    """A part of the fitting rows, with statistics that leave their labels out, as they will a new row's."""

    statistics: LabelStatistics
    outputs: np.ndarray
    truth: Combinations

    def chunks(self) -> Iterator[tuple[np.ndarray, Combinations]]:
        step = max(_CELLS_AT_ONCE // max(self.statistics.n_labels, len(self.statistics.entries)), 16)
        for start in range(0, len(self.truth), step):
            yield self.outputs[start : start + step], self.truth[np.arange(len(self.truth))[start : start + step]]


def fit_model(
    outputs: np.ndarray, truth: Combinations, train: Combinations, probabilities: bool, seed: int
) -> JointModel:
    """Fits the model to held-out rows' `outputs` `[n, c]` and `truth`, and to the `train` labels of other rows."""
    c, rng = outputs.shape[1], np.random.default_rng(seed)
    everything = Combinations.join([train, truth])
    terms = Terms.for_sizes(everything.sizes, probabilities)
    weights = terms.default(c)
    if len(truth):
        rows, draws = _affordable_rows_and_draws(truth, c)
        folds = _folds(outputs, truth, train, rng.permutation(len(truth)), rows)
        terms = terms.rescaled(_first_scale(outputs[truth.owners, truth.labels]), 0.0)
        terms = terms.rescaled(*_fit_labels(folds, terms, [LOGIT, ONE], rng).tolist())
        proposal = replace(weights, shared=weights.shared.copy())
        proposal.shared[terms.labels] = _fit_labels(folds, terms, terms.labels, rng)
        weights = _fit_joint(folds, terms, proposal, draws, rng)
    refuse_divergence(weights.shared, weights.of_labels, *weights.stack, weights.normaliser)
    return terms.joint_model(LabelStatistics(everything, c), weights)


def _first_scale(true_outputs: np.ndarray) -> float:
    """Returns a factor that shrinks a very overconfident model's logits, which the features would otherwise clip."""
    sizes = np.abs(true_outputs).clip(_USUAL_LOGIT, _LARGEST_LOGIT)
    return _USUAL_LOGIT / float(np.median(sizes.astype(np.float64))) if len(sizes) else 1.0


def _affordable_rows_and_draws(truth: Combinations, n_labels: int) -> tuple[int, int]:
    """Returns how many rows to fit the weights on, and how many draws to make for each."""
    pairs_a_draw = float(((truth.sizes + 1.0) ** 2).mean())
    rows = min(MAX_ROWS, _MAX_CELLS // n_labels, int(_MAX_SAMPLED_PAIRS / pairs_a_draw / _LEAST_DRAWS))
    rows = min(max(rows, _LEAST_ROWS), len(truth))
    return rows, int(np.clip(_MAX_SAMPLED_PAIRS / pairs_a_draw / rows, _LEAST_DRAWS, _DRAWS))


def _folds(outputs: np.ndarray, truth: Combinations, train: Combinations, order: np.ndarray, rows: int) -> list[_Fold]:
    # One fold is enough when leaving out all the rows still leaves most of the labels.
    count = 1 if rows * _FOLDS <= len(train) + len(truth) else min(_FOLDS, rows)
    folds = []
    for chosen in np.array_split(order[:rows], count):
        others = Combinations.join([train, truth[np.setdiff1d(order, chosen)]])
        folds.append(_Fold(LabelStatistics(others, outputs.shape[1]), outputs[chosen], truth[chosen]))
    return folds


def _fit_labels(folds: list[_Fold], terms: Terms, columns: list[int] | slice, rng: np.random.Generator) -> np.ndarray:
    """Fits a logistic regression on some features, as a choice between each cell's true state and the other one."""
    default = terms.default(folds[0].statistics.n_labels)
    features, offsets = [], []
    for fold in folds:
        model = terms.row_model(fold.statistics, default, with_entry_costs=False)
        for outputs, truth in fold.chunks():
            cells, log_rates = draw_cells(model.log_odds(outputs), truth, rng)
            signs = np.ones(len(cells.labels), np.float32)
            signs[np.searchsorted(cells.cells(outputs.shape[1]), truth.cells(outputs.shape[1]))] = -1
            features.append(model.features(outputs, cells)[:, columns] * signs[:, None])
            offsets.append(-log_rates * signs)
    wrong, offset = np.concatenate(features), np.concatenate(offsets)
    both = np.stack([np.zeros_like(wrong), wrong], axis=1).reshape(2 * len(wrong), -1)
    choices = Choices(both, np.stack([np.zeros(len(offset)), offset], axis=1).ravel(), np.full(len(wrong), 2))
    mean = default.shared[columns]
    return fit_weights(choices, _prior(choices, mean, mean, folds, np.zeros(len(mean), bool)))


def _prior(choices: Choices, mean: np.ndarray, start: np.ndarray, folds: list[_Fold], bounded: np.ndarray) -> Prior:
    """Returns a prior that says as much about each weight as two rows do, and far more when rows are few."""
    _, hessian = choices.derivatives(choices.features, choices.offsets + product(choices.features, start))
    rows = sum(len(fold.truth) for fold in folds)
    return Prior(mean, (hessian.diagonal() / rows + 0.5) * 2 * _prior_strength(rows), bounded)


def _prior_strength(rows: int) -> float:
    return 1 + _FEW_ROWS**2 / 4 / rows


def _fit_joint(folds: list[_Fold], terms: Terms, proposal: Weights, draws: int, rng: np.random.Generator) -> Weights:
    c = len(proposal.of_labels)
    contrasts = _contrasts(folds, terms, proposal, draws, rng)
    start, bounded = np.zeros(terms.width), np.zeros(terms.width, bool)
    start[terms.labels], bounded[terms.costs] = proposal.shared[terms.labels], True
    prior = _prior(contrasts.choices, terms.default(c).shared, start, folds, bounded)
    fit = JointFit(contrasts, terms, prior, start, c)
    fit.run()
    stack = fit.add_stack(*_common_logits(folds, terms))
    weights = Weights(fit.shared, fit.of_labels, stack, proposal.normaliser)
    summaries = np.concatenate([terms.row_model(fold.statistics, weights).summaries(fold.outputs) for fold in folds])
    return replace(weights, normaliser=_fit_normaliser(summaries, fit.log_totals()))


def _common_logits(folds: list[_Fold], terms: Terms) -> tuple[np.ndarray, np.ndarray]:
    """Returns the commonest labels, and their rescaled logits in every fitting row."""
    statistics, logits = folds[0].statistics, []
    labels = np.sort(np.argsort(-statistics.log_odds, kind="stable")[:MAX_STACKED]).astype(np.int32)
    model = terms.row_model(statistics, terms.default(statistics.n_labels), with_entry_costs=False)
    for outputs, _ in (chunk for fold in folds for chunk in fold.chunks()):
        wanted = Combinations.of_sizes(np.full(len(outputs), len(labels)), np.tile(labels, len(outputs)))
        logits.append(model.features(outputs, wanted)[:, LOGIT].astype(np.float64))
    return labels, np.concatenate(logits).reshape(-1, len(labels))


def _contrasts(folds: list[_Fold], terms: Terms, proposal: Weights, draws: int, rng: np.random.Generator) -> Contrasts:
    parts = []
    for fold in folds:
        model = terms.row_model(fold.statistics, proposal, with_entry_costs=False)
        parts += [_candidates(model, terms, fold.statistics, *chunk, draws, rng) for chunk in fold.chunks()]
    return Contrasts.join(parts)


def _candidates(
    model: RowModel,
    terms: Terms,
    statistics: LabelStatistics,
    outputs: np.ndarray,
    truth: Combinations,
    draws: int,
    rng: np.random.Generator,
) -> Contrasts:
    """Draws rivals to each row's truth: seen combinations from the catalogue, unseen ones from independent labels."""
    (n, c), log_odds = outputs.shape, model.log_odds(outputs)
    rates, true_entries = entry_rates(log_odds, statistics, draws), model.find(truth)
    drawn_entries, entry_rows = np.divmod(np.flatnonzero(rng.random(rates.shape, np.float32) < rates), n)
    wrong = drawn_entries != true_entries[entry_rows]
    independent = IndependentDraws(log_odds, draws)
    drawn_rows, drawn = independent.draw(rng)
    unseen = model.find(drawn) < 0

    rows = np.concatenate([np.arange(n), entry_rows[wrong], drawn_rows[unseen]])
    entries = np.concatenate([true_entries, drawn_entries[wrong], np.full(unseen.sum(), -1)])
    order = rows.argsort(kind="stable")
    candidates = Combinations.join([truth, statistics.entries[drawn_entries[wrong]], drawn[unseen]])[order]
    rows, entries = rows[order], entries[order]
    log_rates = independent.log_rates(rows, candidates)
    log_rates[entries >= 0] = np.log(rates[entries[entries >= 0], rows[entries >= 0]])

    places = rows[candidates.owners] * c + candidates.labels
    used = np.zeros(n * c, bool)
    used[places] = True
    wanted = Combinations.of_cells(np.flatnonzero(used), n, c)
    cells = Combinations.of_sizes(candidates.sizes, (used.cumsum() - 1)[places])
    cell_features = model.features(outputs, wanted)
    features = terms.features(statistics, candidates, entries, cells.sums(cell_features))
    choices = Choices(features, -log_rates, np.bincount(rows))
    return Contrasts(choices, cells, wanted, cell_features[:, LOGIT].copy())


def _fit_normaliser(summaries: np.ndarray, log_totals: np.ndarray) -> np.ndarray:
    """Returns the weights of a ridge regression of what the first summary misses, then its fitted values' range."""
    design = summaries.astype(np.float64)
    ridge = np.diag((design.var(axis=0) * _NORMALISER_RIDGE + 0.1) * _prior_strength(len(design)))
    weights = np.linalg.solve(design.T @ design + ridge, design.T @ (log_totals - design[:, 0]))
    corrections = product(summaries, weights)
    return np.append(weights, [corrections.min(), corrections.max()])
