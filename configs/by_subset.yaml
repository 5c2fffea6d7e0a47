# Goes after asrs.yaml: one threshold, and one guarantee, for each export that the reports came from.
data:
  init_args:
    group_column: subset
trainer:
  default_root_dir: runs/asrs_by_subset
