# Goes after arxiv.yaml: the arXiv set of Najjar, Berthou and Vorobieva, from the Hugging Face hub.
data:
  init_args:
    path: null
    hub_name: TimSchopf/arxiv_categories
    text_column: [title, abstract]
    label_column: categories
    label_after: "->"
trainer:
  default_root_dir: runs/arxiv_hub
