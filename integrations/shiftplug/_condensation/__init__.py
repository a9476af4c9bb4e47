"""Data set condensation: `provide` and its contract, sets, coresets, networks and scores."""
