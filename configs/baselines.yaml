# The arms that a reviewer asks for. The untrained model, and its vote without training, are the table's first columns.
# Give the task as flags: ttrl sweep configs/baselines.yaml --output runs/baselines --data ...
command: train
base: {final_vote: false}
grid:
  arm:
    sft: {loss: sft}
    ttrv-reward: {reward: frequency}
    temperature:
    layer-reuse: {rollouts: arch}
    teacher: {teacher: HuggingFaceTB/SmolVLM-500M-Instruct}
    gold-control: {reward: gold}
    random-control: {reward: random}
  seed: [0, 1, 2]
