"""The tuning daemon: a durable queue on the log, its API and dashboard, and its client."""
