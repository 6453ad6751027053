"""The directory of what each node of a cluster holds."""
