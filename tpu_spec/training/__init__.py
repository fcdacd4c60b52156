"""Makes an EAGLE-3 head or a DSpark drafter for a model that has none."""
