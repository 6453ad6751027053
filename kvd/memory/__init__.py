"""Arenas, the planner and the movers."""
