"""The directory of what each node of a cluster holds, and how long a lookup waits for those nodes."""
