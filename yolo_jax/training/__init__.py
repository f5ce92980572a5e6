"""Training: one compiled step, and the loop around it."""
