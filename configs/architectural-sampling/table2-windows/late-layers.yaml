# Architectural-sampling paper, Table 2.
# Our assumption: these windows. The paper does not say which of the 36 layers are late.
model: Qwen/Qwen3-VL-8B-Instruct
data: cv-bench
n: 9
temperature: 0.6
repair: none
rollouts: arch
paths: "31:33x2,32:34x2,33:35x2,34:36x2,31:33x4,32:34x4,33:35x4,34:36x4"
