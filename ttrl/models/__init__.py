"""Load a checkpoint, build its prompts, encode its images once and drive its decoder layer by layer."""
