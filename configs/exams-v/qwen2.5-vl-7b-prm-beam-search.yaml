# EXAMS-V paper, Table 1: S-PRM-BAS, on dev-200.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: exams-v
subset: 200
method: prm-bas
descriptions: 2
beam_width: 4
beam_branches: 2
beam_spread: 0.05
beam_depth: 6
step_tokens: 256
prm_layout: single-turn
temperature: 0.7
top_p: 0.95
repair: none
