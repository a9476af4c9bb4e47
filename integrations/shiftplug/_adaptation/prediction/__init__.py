"""Predicting on frames that have no labels."""
