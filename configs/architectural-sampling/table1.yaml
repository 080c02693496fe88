# Architectural-sampling paper, Table 1: coverage. Choose the column with --data.
command: eval
base: {data: cv-bench, n: 9, temperature: 0.6, repair: none}
grid:
  model:
    - Qwen/Qwen2.5-VL-7B-Instruct
    - Qwen/Qwen3-VL-2B-Instruct
    - Qwen/Qwen3-VL-8B-Instruct
    - Qwen/Qwen3.5-2B
    - Qwen/Qwen3.5-4B
  pool:
    temperature:
    arch: {rollouts: arch, paths: paper}
