# Architectural-sampling paper, Table 7: five repeats.
# Our assumption: the seeds.
command: eval
base: {model: Qwen/Qwen3-VL-8B-Instruct, data: cv-bench, n: 9, temperature: 0.6, repair: none}
grid:
  pool:
    temperature:
    arch: {rollouts: arch, paths: paper}
  seed: [0, 1, 2, 3, 4]
