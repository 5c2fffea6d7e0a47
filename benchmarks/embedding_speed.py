"""Local ellipsoids on one CPU thread, against faiss and a bare matrix product: `python -m benchmarks.embedding_speed`.

It needs `pip install faiss-cpu`.
"""

from dataclasses import replace
from functools import partial

import faiss
import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.local_loop import SHAPES, Residuals, batched_scores
from benchmarks.printing import print_header
from benchmarks.timing import cpu_seconds

ROWS = 2_000
EMBEDDINGS = (50_000, 384, 4, 100)


def faiss_scores(fitting: Residuals, new: Residuals, k: int, local_weight: float = 0.95) -> Tensor:
    """Scores with faiss's exact float32 index, and batched torch for the rest."""
    index = faiss.IndexFlatL2(fitting.features.shape[1])
    index.add(fitting.features.numpy())
    near = fitting.target[torch.from_numpy(index.search(new.features.numpy(), k)[1])]
    near -= near.mean(dim=1, keepdim=True)
    covariance = local_weight / (k - 1) * (near.mT @ near) + (1 - local_weight) * fitting.target.T.cov()
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), new.target[:, :, None], upper=False)
    return whitened.norm(dim=(1, 2))


def product_seconds(fitting: Residuals, new: Residuals) -> float:
    """The time of every pair's dot product, in blocks that stay in the cache, by the faster of torch and NumPy."""
    out = torch.empty(ROWS, 1000)

    def multiply(library: object) -> None:
        for points in fitting.features.split(out.shape[1]):
            if library is torch:
                torch.mm(new.features, points.T, out=out)
            else:
                np.matmul(new.features.numpy(), points.numpy().T, out=out.numpy())

    return min(cpu_seconds(partial(multiply, library), 3) for library in (torch, np))


def main() -> None:
    torch.set_num_threads(1)
    columns = "`LocalCovariance`", "faiss with torch", "The product alone", "Ours / faiss", "Ours / product"
    print_header("Fitting rows, features, targets, k", *columns)
    for n, d, m, k in (*SHAPES, EMBEDDINGS):
        fitting, new = (Residuals.generate(rows, d, m, seed) for seed, rows in enumerate((n, ROWS)))
        fitting, new = (replace(rows, features=rows.features.float()) for rows in (fitting, new))
        jobs = [partial(scores, fitting, new, k) for scores in (batched_scores, faiss_scores)]
        with threadpool_limits(1):
            # In float32, faiss takes another neighbour for a few rows.
            assert (jobs[0]() / jobs[1]() - 1).abs().median() < 1e-9
            ours, peer, product = *(cpu_seconds(job, 3) for job in jobs), product_seconds(fitting, new)
        times = " | ".join(f"{1e6 / ROWS * each:,.0f}" for each in (ours, peer, product))
        print(f"| {n:,}, {d}, {m}, {k} | {times} | {ours / peer:.2f} | {ours / product:.2f} |", flush=True)


if __name__ == "__main__":
    main()
