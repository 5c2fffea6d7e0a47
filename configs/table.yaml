# A regressor on a table whose targets are the columns named target_*. For your own, pass --data.path.
model:
  class_path: train.regression.model.Regressor
data:
  class_path: train.regression.data.TableData
  init_args:
    path: $CONFORMAL_TORCH_DATA/regression/scm20d.csv.gz
    target_columns: target_*
conformal:
  score:
    class_path: conformal_torch.EllipsoidScore
    init_args:
      covariance:
        class_path: conformal_torch.LearnedCovariance
trainer:
  default_root_dir: runs/table
  max_epochs: 60
  accelerator: cpu
  log_every_n_steps: 1
