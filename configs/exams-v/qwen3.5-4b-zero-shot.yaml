# EXAMS-V paper, Table 1: B0, zero-shot.
model: Qwen/Qwen3.5-4B
data: exams-v
method: zero-shot
repair: none
