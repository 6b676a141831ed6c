"""What several passes read from a graph."""
