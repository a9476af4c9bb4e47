"""How plugins are found, configured and checked."""
