# A head on frozen MiniLM, for the anomalies in aviation safety reports.
model:
  class_path: train.text.model.TextClassifier
  init_args:
    encoder: sentence-transformers/all-MiniLM-L6-v2
    max_length: 128
data:
  class_path: train.text.data.TextData
  init_args:
    path: $CONFORMAL_TORCH_DATA/text/asrs.jsonl.gz
    # The file is in the order of the reports, but the published figures are for a random split.
    splits: {validation: 0.12, calibration: 0.15, test: 0.15, order: random}
conformal:
  score:
    class_path: conformal_torch.LearnedInteractionScore
trainer:
  default_root_dir: runs/asrs
  max_epochs: 20
  devices: 1
