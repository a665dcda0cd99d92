"""Readers of stacks, processes, the host and the GPU. They never judge."""
