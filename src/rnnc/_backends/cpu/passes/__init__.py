"""The rewrites that pay on a CPU, and the order of all the passes."""
