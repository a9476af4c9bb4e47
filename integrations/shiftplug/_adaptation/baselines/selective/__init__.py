"""The baselines that minimise entropy on a selection of each batch."""
