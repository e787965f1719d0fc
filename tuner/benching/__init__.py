"""Times a whole bundle, and each kernel's share of it."""
