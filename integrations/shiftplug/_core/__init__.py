"""What every part needs: hooks, the registry, options, errors, limits, files and random state."""
