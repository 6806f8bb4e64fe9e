"""DTensors, and a vocabulary that is split between ranks."""
