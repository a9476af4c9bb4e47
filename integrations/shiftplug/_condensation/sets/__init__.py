"""Condensed sets, and their file formats."""
