# Architectural-sampling paper, Table 5: training. Choose the column with --data.
# As in the paper there is no screen, rotation or guard, so it can make a model worse.
# Our assumption: three epochs, and which six of the nine paths train.
command: train
base: {data: cv-bench, ask: letters, consult: none, n: 6, adapt: 20, epochs: 3, temperature: 0.6, rotate: false, guard: false}
grid:
  model: [Qwen/Qwen3-VL-8B-Instruct, Qwen/Qwen3.5-2B]
  pool:
    temperature:
    arch: {rollouts: arch, paths: "1:3x2,2:4x2,3:5x2,4:6x2,1:3x4"}
