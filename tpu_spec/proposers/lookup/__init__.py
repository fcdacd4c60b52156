"""Drafters that copy from earlier text."""
