"""Parse, build, run, save. Only these modules join training to evaluation, or hand an answer key to anything."""
