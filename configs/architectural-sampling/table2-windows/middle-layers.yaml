# Architectural-sampling paper, Table 2.
# Our assumption: these windows. The paper does not say which of the 36 layers are middle.
model: Qwen/Qwen3-VL-8B-Instruct
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: arch
paths: "16:18x2,17:19x2,18:20x2,19:21x2,16:18x4,17:19x4,18:20x4,19:21x4"
