# A head on frozen MiniLM, for the categories of arXiv abstracts.
model:
  class_path: train.text.model.TextClassifier
  init_args:
    encoder: sentence-transformers/all-MiniLM-L6-v2
    max_length: 128
data:
  class_path: train.text.data.TextData
  init_args:
    path: $CONFORMAL_TORCH_DATA/text/arxiv.jsonl.gz
    splits:
      # The file is in the order of submission, but the published figures are for a random split.
      order: random
      validation: 2000
      calibration: 2000
      test: 2000
      # Encoding is nearly all of the run's time. null trains on every remaining row.
      max_train_rows: 8000
conformal:
  score:
    class_path: conformal_torch.LearnedInteractionScore
trainer:
  default_root_dir: runs/arxiv
  max_epochs: 20
  devices: 1
