# EXAMS-V paper, Table 1, for Qwen3.5.
command: eval
base: {model: Qwen/Qwen3.5-4B, data: exams-v, temperature: 0.7, top_p: 0.95, max_new_tokens: 2048, repair: none}
grid:
  row:
    B0: {method: zero-shot}
    B1: {method: cot, max_new_tokens: 1024}
    B2: {reasoning: true, n: 8, max_new_tokens: 1024}
    SC-2k: {reasoning: true, n: 8}
    SC-2k-at-0.3: {reasoning: true, n: 8, temperature: 0.3}
    SC-2k-at-0.5: {reasoning: true, n: 8, temperature: 0.5}
    SC-2k-at-0.9: {reasoning: true, n: 8, temperature: 0.9}
    SC-16: {reasoning: true, n: 16}
    R1: {reasoning: true, n: 8, selector: critic}
    R2: {reasoning: true, n: 8, selector: prm, prm_layout: single-turn}
    S-best: {reasoning: true, n: 16, repair: all-unreadable}
