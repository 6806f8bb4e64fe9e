"""`fusestep try`: five minutes on a GPU, and one file that says how they went."""
