"""Makes an EAGLE-3 head for a model that has none."""
