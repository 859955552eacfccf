"""What the process has of its machine: memory, processors, a disk cache, and safety across forks."""
