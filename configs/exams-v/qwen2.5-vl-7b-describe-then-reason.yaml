# EXAMS-V paper, Table 1: S-DTR, on dev-200.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: exams-v
subset: 200
method: describe
descriptions: 4
chains: 4
max_new_tokens: 1024
temperature: 0.7
top_p: 0.95
repair: none
