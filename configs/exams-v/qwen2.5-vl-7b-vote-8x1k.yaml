# EXAMS-V paper, Table 1: B2, self-consistency.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: exams-v
method: sc
reasoning: true
n: 8
max_new_tokens: 1024
temperature: 0.7
top_p: 0.95
repair: none
