"""EAGLE, EAGLE-3 and MTP heads."""
