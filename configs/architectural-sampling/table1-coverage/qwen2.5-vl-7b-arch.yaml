# Architectural-sampling paper, Table 1. Choose the column with --data.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: arch
paths: paper
