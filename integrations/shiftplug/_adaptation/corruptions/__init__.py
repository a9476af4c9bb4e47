"""The 15 common corruptions: the official benchmarks, and their regeneration from clean images."""
