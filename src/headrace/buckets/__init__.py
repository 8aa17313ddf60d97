"""Which shapes get programs of their own, and building those in the background."""
