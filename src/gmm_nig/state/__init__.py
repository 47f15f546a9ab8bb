"""What a head saves, and how it takes a saved state of any released format."""
