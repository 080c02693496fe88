"""Questions from files, folders, benchmarks and the demo. Gold answers travel apart, in an answer key."""
