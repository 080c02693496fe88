# EXAMS-V paper, Table 1: SC 2k-tok, which is also the temperature sweep at 0.7.
model: Qwen/Qwen3.5-4B
data: exams-v
method: sc
reasoning: true
n: 8
max_new_tokens: 2048
temperature: 0.7
top_p: 0.95
repair: none
