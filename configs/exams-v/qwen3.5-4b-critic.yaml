# EXAMS-V paper, Table 1: R1, the generative critic on the self-consistency pool.
model: Qwen/Qwen3.5-4B
data: exams-v
method: sc
reasoning: true
n: 8
max_new_tokens: 2048
selector: critic
temperature: 0.7
top_p: 0.95
repair: none
