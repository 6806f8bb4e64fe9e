"""What makes a raw address safe: the layout of logits, memory, and lists of tensors."""
