from pathlib import Path

import openpyxl

from train.demo import regression_demo, review_demo, text_demo
from train.text.tickets import generate_tickets

SMALL = ["--data.splits.validation=100", "--data.splits.calibration=100", "--data.splits.test=100", "--data.rows=600"]
SMALL += ["--trainer.max_epochs=2", "--trainer.logger=false"]


def test_the_text_demo_gives_sets_a_report_and_a_queue(encoder, capsys):
    text_demo(Path("demo"), [f"--model.encoder={encoder}", *SMALL])
    assert capsys.readouterr().out.count("$ conformal-torch") == 3
    assert "damaged item" in Path("demo/report.html").read_text(encoding="utf-8")
    review_demo(Path("demo"))
    assert '"id","decision","priority","best_guess","check"' in capsys.readouterr().out
    names, *rows = openpyxl.load_workbook("demo/queue.xlsx").active.values
    assert (names[-1], len(rows)) == ("text", 100)


def test_many_tickets_have_no_number_like_those_that_people_type():
    texts, _ = generate_tickets(1000)
    assert sum("Case" not in text for text in texts) > 200
    assert len(set(texts)) > 950


def test_the_regression_demo_reports_on_both_shapes():
    regression_demo(Path("demo"), SMALL)
    assert "CopulaScore" in Path("demo/box.html").read_text(encoding="utf-8")
    assert "LocalCovariance" in Path("demo/local-ellipsoid.html").read_text(encoding="utf-8")
