# Architectural-sampling paper, Table 1. Choose the column with --data.
command: eval
model: Qwen/Qwen3-VL-8B-Instruct
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: arch
paths: paper
