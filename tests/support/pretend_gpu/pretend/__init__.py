"""A pretend GPU over real CPU tensors. Python sees `cuda:N`; C++ sees the CPU, so autograd, DDP and FSDP really run.

It patches some of torch's private names, and so is written for the locked release. These variables set it up:

PRETEND_GPUS        how many there are
PRETEND_GPU_MB      the memory of each
PRETEND_GPU_LOG     a folder, in which each process lists its waits, collectives and kernels
PRETEND_NCCL_HANG   the number of the NCCL collective that never ends
"""
