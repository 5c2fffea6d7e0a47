# A head on frozen MiniLM, for your own labelled texts: pass --data.path.
model:
  class_path: train.text.model.TextClassifier
data:
  class_path: train.text.data.TextData
trainer:
  default_root_dir: runs/text
  devices: 1
