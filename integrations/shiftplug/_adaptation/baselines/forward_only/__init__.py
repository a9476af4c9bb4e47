"""The baselines that correct the model's output, and need no gradients."""
