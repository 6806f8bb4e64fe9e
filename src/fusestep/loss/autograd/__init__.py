"""What autograd and the compilers need of any loss: one Function, and the same as two ops."""
