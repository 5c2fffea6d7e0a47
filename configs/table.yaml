# A regressor for your own table, whose targets are the columns named target_*: pass --data.path.
model:
  class_path: train.regression.model.Regressor
data:
  class_path: train.regression.data.TableData
  init_args:
    target_columns: target_*
trainer:
  default_root_dir: runs/table
  max_epochs: 60
  accelerator: cpu
