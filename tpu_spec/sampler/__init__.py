"""The public calls, and the back ends that run them."""
