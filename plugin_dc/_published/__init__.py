"""`dc` and `dsa`, as their papers describe them. This file imports no torch."""
