"""Logits that are spread over a mesh. Chips exchange maxima, counts and masses, and never the logits."""
