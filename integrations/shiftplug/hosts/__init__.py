"""Every registered method and provider, inside other tools. Each module imports its own host, and no other."""

__all__: list[str] = []
