"""Tables and charts for notebooks and terminals."""
