# Goes after a text config: fine-tunes the whole encoder on a GPU, on every training row.
model:
  init_args:
    frozen: false
    max_length: 256
    learning_rate: 1.0e-4
    weight_decay: 0.01
data:
  init_args:
    batch_size: 32
    splits:
      max_train_rows: null
trainer:
  accelerator: gpu
  precision: bf16-mixed
  max_epochs: 10
  gradient_clip_val: 1.0
