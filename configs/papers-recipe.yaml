# Training as TTRV and the architectural-sampling paper do it: lettered lists, each question's own pool, and sampled
# GRPO on 20 questions for 3 epochs at 1e-5. For the paper's very pool, add
#   --rollouts arch --paths paper --rotate false --guard false
command: train
ask: letters
consult: none
