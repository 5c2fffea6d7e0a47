"""The fine-tuning overlay's settings on a Trainer of our own, so that neither jsonargparse nor a network is needed."""

import pytest
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import ModelCheckpoint

import conformal_torch as ct
from tests.train.support import assert_stock_export_matches_training, covers
from train.conformal import build_predictor
from train.finish import finish
from train.run_folder import RunFolder
from train.splits import Splits
from train.text.data import TicketData
from train.text.model import TextClassifier


def trained(encoder, accelerator, frozen):
    seed_everything(0)
    data = TicketData(2000, splits=Splits(validation=100, calibration=300, test=300), batch_size=32)
    model = TextClassifier(data.target_names, encoder, frozen=frozen, learning_rate=1e-2, weight_decay=0.01)
    trainer = Trainer(
        accelerator=accelerator,
        devices=1,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        max_epochs=4,
        default_root_dir="run",
        callbacks=[ModelCheckpoint(monitor="validation/loss")],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    return finish(trainer, model, data, build_predictor(data, ct.InteractionScore(), "sets", {}, 0.1), RunFolder("run"))


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fine_tuning_in_mixed_precision_learns_and_exports_for_the_cpu(encoder, accelerator):
    results = trained(encoder, accelerator, frozen=False)

    assert results["micro_f1"] > 0.6
    assert covers(results)
    assert_stock_export_matches_training(tolerance=1e-3)


@pytest.mark.gpu
def test_embeddings_cached_on_a_gpu_give_the_logits_of_the_cpu(encoder):
    trained(encoder, "cuda", frozen=True)
    assert_stock_export_matches_training(tolerance=1e-3)
