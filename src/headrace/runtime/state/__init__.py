"""What a state carries, and how its values lie in memory."""
