"""The prefix store: an index with no I/O, over a RAM tier and a disk tier."""
