"""Programs, and facts about their graphs and nodes."""
