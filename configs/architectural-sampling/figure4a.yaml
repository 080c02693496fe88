# Architectural-sampling paper, Figure 4a: layer reuse at several temperatures.
# Our assumption: the steps. The text names only 0 and 0.6.
command: eval
base: {model: Qwen/Qwen3-VL-8B-Instruct, data: cv-bench, n: 9, repair: none, rollouts: arch, paths: paper}
grid:
  temperature: [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]
