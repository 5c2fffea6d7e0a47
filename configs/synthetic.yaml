# A regressor on the synthetic set of Messoudi, Destercke and Rousseau, with their sizes and local ellipsoids.
model:
  class_path: train.regression.model.Regressor
  init_args:
    hidden: [64, 64]
data:
  class_path: train.regression.data.SyntheticData
  init_args:
    rows: 50000
    splits: {validation: 8000, calibration: 8000, test: 10000}
conformal:
  # Local ellipsoids keep the validation rows, which are generated here.
  store_rows: true
  score:
    class_path: conformal_torch.EllipsoidScore
    init_args:
      covariance:
        class_path: conformal_torch.LocalCovariance
trainer:
  default_root_dir: runs/synthetic
  max_epochs: 10
  accelerator: cpu
  callbacks:
    # Logs conformal/coverage and conformal/log_size at each epoch, from the validation rows alone.
    - class_path: conformal_torch.callback.ConformalCallback
      init_args:
        score:
          class_path: conformal_torch.EllipsoidScore
