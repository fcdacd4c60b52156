"""Compiling ahead of time, its cache, and the guard against later compiles."""
