# DDP on the GPUs of one machine. Set --num_processes to their number.
# ttrl chooses the precision itself, so mixed_precision stays off.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 8
