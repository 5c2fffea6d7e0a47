"""The synthetic set of Messoudi, Destercke and Rousseau (COPA 2022)."""

import numpy as np

_MIXING = np.array([[0.7, 0.3], [0.2, 0.8]])
_CORNERS = np.array([[5.0, 5.0], [-5.0, -5.0], [5.0, -5.0], [-5.0, 5.0]])
_CORRELATION_AT_CORNERS = np.array([0.9, 0.9, -0.9, -0.9])
_VARIANCE = 0.1


def synthetic_rows(rows: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Features and targets, both `[rows, 2]`. The targets' noise takes its correlation from the nearby corners."""
    features = generator.uniform(-5, 5, (rows, 2))
    closeness = (np.linalg.norm(features[:, None] - _CORNERS, axis=2) + 1e-6) ** -4
    correlation = closeness @ _CORRELATION_AT_CORNERS / closeness.sum(axis=1)
    first, second = generator.standard_normal((2, rows))
    noise = np.stack([first, correlation * first + np.sqrt(1 - correlation**2) * second], axis=1)
    return features, features @ _MIXING.T + np.sqrt(_VARIANCE) * noise
