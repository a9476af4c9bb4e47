"""The contracts of methods and of providers, as checks that run on any plugin."""

__all__: list[str] = []
