"""What makes a functional program run."""
