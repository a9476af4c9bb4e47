"""`dc-fast`: our own recipe for gradient matching."""
