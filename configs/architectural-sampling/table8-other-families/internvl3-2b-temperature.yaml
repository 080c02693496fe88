# Architectural-sampling paper, Table 8. Choose the column with --data.
model: OpenGVLab/InternVL3-2B-hf
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: temperature
