# Architectural-sampling paper, Table 4.
# Our assumption: k, which the paper does not give.
model: Qwen/Qwen3-VL-8B-Instruct
data: cv-bench
n: 9
temperature: 0.6
repair: none
top_k: 50
