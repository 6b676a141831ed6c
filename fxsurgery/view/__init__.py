"""Pictures, the workbench and the saved report. They only read."""
