"""What measuring a user's own function needs beyond what the built-in ops do."""
