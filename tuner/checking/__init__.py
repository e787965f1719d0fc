"""Telling right results from wrong ones: the test data, and what may be expected of it."""
