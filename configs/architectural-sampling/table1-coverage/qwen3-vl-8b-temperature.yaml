# Architectural-sampling paper, Table 1. Choose the column with --data.
# Also the Temperature rows of Tables 2 to 4.
model: Qwen/Qwen3-VL-8B-Instruct
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: temperature
