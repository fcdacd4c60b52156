"""The part of a serving step that every host shares: a table of requests, and the step around the logits."""
