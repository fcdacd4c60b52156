"""What every back end shares: a call, its results, and the noise."""
