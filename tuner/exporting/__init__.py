"""Writes a run's winners as a bundle, and puts it in place."""
