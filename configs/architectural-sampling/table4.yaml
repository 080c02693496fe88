# Architectural-sampling paper, Table 4: other ways of decoding.
# Our assumption: k and p, which the paper does not give.
command: eval
base: {model: Qwen/Qwen3-VL-8B-Instruct, data: cv-bench, n: 9, temperature: 0.6, repair: none}
grid:
  decoding:
    temperature:
    top-k: {top_k: 50}
    top-p: {top_p: 0.9}
    beam-search: {method: beam}
    arch: {rollouts: arch, paths: paper}
