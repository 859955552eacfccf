"""How products and scans are scheduled on a CPU: packing, chunks, sweeps and threads."""
