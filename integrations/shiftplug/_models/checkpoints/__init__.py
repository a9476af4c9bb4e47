"""Files of weights: reading them safely, choosing a set of weights in them, and fitting it to a network."""
