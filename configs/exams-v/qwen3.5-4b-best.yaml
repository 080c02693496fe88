# EXAMS-V paper, Table 1: S-best, with guided repair.
command: eval
model: Qwen/Qwen3.5-4B
data: exams-v
method: sc
reasoning: true
n: 16
max_new_tokens: 2048
repair: all-unreadable
temperature: 0.7
top_p: 0.95
