"""Frozen networks that give features: any model, with or without a head."""
