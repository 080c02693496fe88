# Architectural-sampling paper, Table 2: where the window lies.
# Our assumption: the middle and late windows. The paper does not say which of the 36 layers they are.
command: eval
base: {model: Qwen/Qwen3-VL-8B-Instruct, data: cv-bench, n: 9, temperature: 0.6, repair: none}
grid:
  layers:
    temperature:
    early: {rollouts: arch, paths: paper}
    middle: {rollouts: arch, paths: "16:18x2,17:19x2,18:20x2,19:21x2,16:18x4,17:19x4,18:20x4,19:21x4"}
    late: {rollouts: arch, paths: "31:33x2,32:34x2,33:35x2,34:36x2,31:33x4,32:34x4,33:35x4,34:36x4"}
