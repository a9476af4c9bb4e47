"""The `shiftplug` command: parsing and printing only."""

__all__: list[str] = []
