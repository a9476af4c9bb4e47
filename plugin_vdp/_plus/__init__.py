"""`vdp-plus`, which is ours and not the paper's. docs/methods/vdp-plus.md explains it. This file imports no torch."""
