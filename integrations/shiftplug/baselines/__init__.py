"""The methods and providers that the papers compare with."""

__all__: list[str] = []
