"""What a head saves, and how it opens a state of any released format."""
