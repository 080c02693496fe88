"""The TRL trainer, shared-prefix scoring, the preflight and the collapse guard."""
