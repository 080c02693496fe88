# EXAMS-V paper, Table 1: B2, self-consistency, which is also SC 1k-tok.
model: Qwen/Qwen3.5-4B
data: exams-v
method: sc
reasoning: true
n: 8
max_new_tokens: 1024
temperature: 0.7
top_p: 0.95
repair: none
