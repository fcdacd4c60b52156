"""Tokenizers, chat templates, and turning tokens back into text."""
