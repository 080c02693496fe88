# Architectural-sampling paper, Table 8: other families. Choose the column with --data.
command: eval
base: {data: cv-bench, n: 9, temperature: 0.6, repair: none}
grid:
  model: [google/gemma-3-4b-it, OpenGVLab/InternVL3-2B-hf]
  pool:
    temperature:
    arch: {rollouts: arch, paths: paper}
