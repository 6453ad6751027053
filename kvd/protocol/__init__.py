"""What daemons and clients say to each other. Imports nothing else of kvd, nor numpy or torch."""
