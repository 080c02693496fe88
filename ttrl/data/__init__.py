"""Questions and their images. Gold answers travel apart, in an answer key."""
