# EXAMS-V paper, Table 1: B1, chain of thought.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: exams-v
method: cot
max_new_tokens: 1024
repair: none
