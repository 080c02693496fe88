# Does training help? Give the task as flags: ttrl sweep configs/study.yaml --output runs/study --data ...
command: train
grid:
  arm:
    temperature:
    arch: {rollouts: arch}
    gold-control: {reward: gold}
  seed: [0, 1, 2]
