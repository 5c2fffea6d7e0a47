"""Runs the Python examples of the README and the manual, and checks the output and the links that they show."""

import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
DECIMAL = re.compile(r"\d+\.\d+")


class MyModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 6)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def what_the_readme_takes_as_given():
    torch.manual_seed(0)
    x = torch.randn(6000, 8)
    rows = TensorDataset(x, torch.bernoulli((4 * x[:, :6] - 3).sigmoid()))
    train, validation, test = (DataLoader(part, 100) for part in random_split(rows, [2000] * 3))
    return {"MyModel": MyModel, "pl": pl, "train": train, "validation": validation, "test": test, "x": x[:4]}


MANUAL = ["getting-started", "label-sets", "learned-score", "regression", "rules", "plots", "architecture", "inputs"]
MANUAL += ["decisions", "hierarchies", "single-label", "over-time", "choosing"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in MANUAL)])
def test_examples_print_what_the_page_shows(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = what_the_readme_takes_as_given() if page == "README.md" else {}
    examples = EXAMPLE.findall((ROOT / page).read_text(encoding="utf-8"))
    assert any(shown for _, shown in examples)
    for code, shown in examples:
        exec(code, names)
        printed = "\n".join(capsys.readouterr().out.splitlines()[-shown.count("\n") :]) + "\n" if shown else ""
        assert DECIMAL.sub("#", printed) == DECIMAL.sub("#", shown)
        # Training ends at slightly different weights on another processor.
        expected = pytest.approx(list(map(float, DECIMAL.findall(shown))), abs=0.011)
        assert list(map(float, DECIMAL.findall(printed))) == expected


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
