"""Online error, train-and-test scores, tables and pictures."""

__all__: list[str] = []
