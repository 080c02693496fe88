# EXAMS-V paper, Table 1: R2, Qwen-VL-PRM, one-shot with the skip rule.
model: Qwen/Qwen3.5-4B
data: exams-v
method: sc
reasoning: true
n: 8
max_new_tokens: 2048
selector: prm
prm_mode: one-shot
prm_layout: single-turn
temperature: 0.7
top_p: 0.95
repair: none
