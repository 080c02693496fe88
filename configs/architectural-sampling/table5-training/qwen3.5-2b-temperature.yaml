# Architectural-sampling paper, Table 5, for `ttrl train`. Choose the column with --data.
# As in the paper there is no screen, rotation or guard, so it can make a model worse.
# Our assumption: three epochs.
model: Qwen/Qwen3.5-2B
data: cv-bench
rollouts: temperature
n: 6
adapt: 20
epochs: 3
temperature: 0.6
rotate: false
guard: false
