"""`vdp`, as the paper describes it. This file imports no torch."""
