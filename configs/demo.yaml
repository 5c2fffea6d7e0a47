# A head on frozen MiniLM, trained on generated support tickets. Needs no data.
model:
  class_path: train.text.model.TextClassifier
  init_args:
    encoder: sentence-transformers/all-MiniLM-L6-v2
    max_length: 64
data:
  class_path: train.text.data.TicketData
  init_args:
    rows: 4000
    splits: {validation: 500, calibration: 1000, test: 1000}
conformal:
  score:
    class_path: conformal_torch.LearnedInteractionScore
trainer:
  default_root_dir: runs/demo
  max_epochs: 20
  devices: 1
