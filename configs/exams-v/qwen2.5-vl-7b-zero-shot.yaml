# EXAMS-V paper, Table 1: B0, zero-shot.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: exams-v
method: zero-shot
repair: none
