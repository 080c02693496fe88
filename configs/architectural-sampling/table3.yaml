# Architectural-sampling paper, Table 3: which tokens the extra passes change.
command: eval
base: {model: Qwen/Qwen3-VL-8B-Instruct, data: cv-bench, n: 9, temperature: 0.6, repair: none}
grid:
  changed:
    temperature:
    all: {rollouts: arch, paths: paper}
    language: {rollouts: arch, paths: paper, tokens: language}
    vision: {rollouts: arch, paths: paper, tokens: vision}
    vision-mean: {rollouts: arch, paths: paper, tokens: vision-mean}
