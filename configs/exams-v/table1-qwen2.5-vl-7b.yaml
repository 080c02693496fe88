# EXAMS-V paper, Table 1, for Qwen2.5-VL. The last two rows are on its dev-200.
command: eval
base: {model: Qwen/Qwen2.5-VL-7B-Instruct, data: exams-v, temperature: 0.7, top_p: 0.95, max_new_tokens: 1024, repair: none}
grid:
  row:
    B0: {method: zero-shot}
    B1: {method: cot}
    B2: {reasoning: true, n: 8}
    R1: {reasoning: true, n: 8, selector: critic}
    R2: {reasoning: true, n: 8, selector: prm, prm_layout: single-turn}
    S-DTR: {subset: 200, method: describe, descriptions: 4, chains: 4}
    S-PRM-BAS: {subset: 200, method: prm-bas, descriptions: 2, prm_layout: single-turn}
