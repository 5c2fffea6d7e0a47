"""Coverage of each ASRS subset, with one threshold and with one for each subset.

It reads the output of `python -m train fit --config configs/asrs.yaml --config configs/by_subset.yaml`.
"""

import json
import warnings
from pathlib import Path

import numpy as np

import conformal_torch as ct

RUN = Path("runs/asrs_by_subset")
DEALS = 1000


def main() -> None:
    if not (RUN / "results.json").is_file():
        raise SystemExit(__doc__)
    warnings.simplefilter("ignore", ct.ConformalWarning)  # The smallest subset has too few rows, as the table shows.
    saved, splits = np.load(RUN / "splits/logits.npz"), ("calibration", "test")
    logits, labels = (np.concatenate([saved[f"{split}_{kind}"] for split in splits]) for kind in ("logits", "labels"))
    lines = [line for split in splits for line in (RUN / f"splits/{split}.jsonl").read_text().splitlines()]
    subsets = np.array([json.loads(line)["subset"] for line in lines])
    score = ct.LearnedInteractionScore()
    score.fit(preds=saved["tune_logits"], target=saved["tune_labels"], train_target=saved["train_labels"])
    scores, generator = score.score(logits, labels), np.random.default_rng(0)

    # One deal leaves a subset too few test rows to judge, so the held-out rows are halved at random many times.
    covered = np.full((2, DEALS, len(scores)), np.nan)
    for deal in range(DEALS):
        calibration, test = np.array_split(generator.permutation(len(scores)), 2)
        pooled = ct.ConformalPredictor(score).calibrate_scores(scores[calibration])
        grouped = ct.ConformalPredictor(score).calibrate_scores(scores[calibration], groups=subsets[calibration])
        covered[0, deal, test] = pooled.covered(scores[test]).numpy()
        covered[1, deal, test] = grouped.covered(scores[test], groups=subsets[test]).numpy()

    # Sizes are those of the last deal's test rows.
    sizes = [
        predictor.predict(logits[test], groups=groups).log_size().exp().numpy()
        for predictor, groups in ((pooled, None), (grouped, subsets[test]))
    ]
    print("| Subset | Held-out rows | Coverage, one threshold | Coverage, its own | Median size, one | Its own |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in np.unique(subsets):
        coverages = [f"{np.nanmean(each[:, subsets == name]):.3f}" for each in covered]
        medians = [np.median(each[subsets[test] == name]) for each in sizes]
        shown = ["everything" if median > 2 ** (labels.shape[1] - 1) else f"{median:,.0f}" for median in medians]
        print("|", " | ".join([name, f"{(subsets == name).sum():,}", *coverages, *shown]), "|")


if __name__ == "__main__":
    main()
