"""The networks that sets are made with and scored on, and their training."""
