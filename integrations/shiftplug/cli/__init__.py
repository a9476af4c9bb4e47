"""The `shiftplug` command: one module for each subcommand, parsing and printing only."""

__all__: list[str] = []
