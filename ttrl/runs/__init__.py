"""The run folder and W&B."""
