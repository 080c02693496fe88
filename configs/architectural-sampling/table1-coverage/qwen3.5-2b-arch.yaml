# Architectural-sampling paper, Table 1. Choose the column with --data.
model: Qwen/Qwen3.5-2B
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: arch
paths: paper
