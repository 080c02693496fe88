# DDP across machines that share a file system. Start it on each of them, with its --machine_rank and the
# first one's --main_process_ip. num_processes counts the GPUs of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
