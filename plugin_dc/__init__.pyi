from ._published.provider import condense as condense
