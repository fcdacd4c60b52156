"""Drafters that guess a whole block in one pass: DFlash and DSpark."""
