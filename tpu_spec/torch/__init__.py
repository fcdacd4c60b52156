"""Tensors in and out, with one file for each kind of device."""
