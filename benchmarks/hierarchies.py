"""Set sizes with the labels' parents, at α = 0.1: `python -m benchmarks.hierarchies`."""

import numpy as np
import torch
from torch import Tensor

import conformal_torch as ct
from benchmarks.data import data_folder
from benchmarks.label_data import Rows, Task, load_task
from benchmarks.printing import print_header
from conformal_torch.labelsets.score import LabelScore

_ASRS_FAMILIES = (
    "ATC Issue",
    "Aircraft Equipment Problem",
    "Airspace Violation",
    "Conflict",
    "Deviation - Altitude",
    "Deviation - Speed",
    "Deviation - Track / Heading",
    "Deviation / Discrepancy - Procedural",
    "Flight Deck / Cabin / Aircraft Event",
    "Ground Event / Encounter",
    "Ground Excursion",
    "Ground Incursion",
    "Inflight Event / Encounter",
    "No Specific Anomaly Occurred",
)


def parents_of(name: str, labels: list[str]) -> dict[str, str]:
    if name == "arxiv":
        return {label: label.partition(".")[0] for label in labels if "." in label}
    return {label: next(filter(label.startswith, _ASRS_FAMILIES)) for label in labels}


def with_parents_as_labels(task: Task, belongs: Tensor) -> Task:
    """Stands in for a model that has outputs for the parents too. A parent's odds are the sum of its children's."""

    def labels(own: Tensor) -> Tensor:
        return torch.cat([own.bool(), own.double() @ belongs > 0], dim=1)

    def rows(own: Rows) -> Rows:
        return Rows(torch.cat([own.logits, (own.logits.double().exp() @ belongs).log()], dim=1), labels(own.labels))

    return Task(labels(task.train_labels), rows(task.tune), rows(task.calibration), rows(task.test))


def measure(score: LabelScore, task: Task) -> str:
    if score.learns_from_preds:
        score.fit(preds=task.tune.logits, target=task.tune.labels, train_target=task.train_labels)
    else:
        score.fit(target=task.train_labels)
    sets = ct.ConformalPredictor(score).calibrate(*task.calibration).predict(task.test.logits, alpha=0.1)
    return f"{sets[:300].log_size().exp().median():,.0f} ({sets.contains(task.test.labels).double().mean():.3f})"


def main() -> None:
    torch.set_num_threads(1)
    print_header("Data", "Base", "`ParentScore`", "Parents as labels", "`HierarchyScore`")
    for name in ("arxiv", "asrs"):
        task, labels = load_task(name), np.load(data_folder() / "logits" / f"{name}.npz")["label_names"].tolist()
        parents = parents_of(name, labels)
        above = sorted(set(parents.values()))
        belongs = torch.tensor([[parents.get(label) == each for each in above] for label in labels]).double()
        both = with_parents_as_labels(task, belongs)
        for kind in (ct.InteractionScore, ct.LearnedInteractionScore):
            cells = [
                measure(ct.ParentScore(kind(label_names=labels), parents), task),
                measure(kind(), both),
                measure(ct.HierarchyScore(kind(label_names=labels + above), parents), both),
            ]
            print(f"| {name} | {kind.__name__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
