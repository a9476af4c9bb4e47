"""Data sets, streams of domains, and condensed sets."""

__all__: list[str] = []
