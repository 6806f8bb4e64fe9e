"""From lists of tensors to the launches of an update. No algorithm is known here."""
