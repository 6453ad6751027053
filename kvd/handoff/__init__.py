"""Hand-offs: offers at the sender, pulls at the receiver."""
