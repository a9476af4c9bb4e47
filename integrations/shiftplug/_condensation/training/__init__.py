"""Training a network on a condensed set, in the way that the set asks for."""
