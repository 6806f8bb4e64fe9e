"""From a public call to a row loss: its checked arguments, and what runs it."""
