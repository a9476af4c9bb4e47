"""Test-time adaptation: `Method` and its contract, the baselines, corruptions and evaluation."""
