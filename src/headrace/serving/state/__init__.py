"""States: what a session carries from one step to the next, and the order and merging of those steps."""
