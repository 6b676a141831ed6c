"""Two programs that share no history, and the first place where they differ."""
