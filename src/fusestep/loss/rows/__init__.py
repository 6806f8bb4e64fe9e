"""The losses of a row of logits, a file for each. They know nothing of heads or of ranks."""
