# Architectural-sampling paper, Table 8. Choose the column with --data.
model: google/gemma-3-4b-it
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: arch
paths: paper
