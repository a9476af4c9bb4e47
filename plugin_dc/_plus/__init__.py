"""`dc-plus`: our own recipe that puts accuracy first. This file imports no torch."""
