# Architectural-sampling paper, Figure 4a.
# Our assumption: the steps of the sweep. The text names only 0 and 0.6.
model: Qwen/Qwen3-VL-8B-Instruct
data: cv-bench
n: 9
temperature: 0.2
repair: none
rollouts: arch
paths: paper
