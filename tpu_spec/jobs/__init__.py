"""Batch jobs: JSON Lines, OpenAI's requests, results, and resuming."""
