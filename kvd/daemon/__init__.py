"""The daemon: its config, its sockets, and the actors behind them."""
