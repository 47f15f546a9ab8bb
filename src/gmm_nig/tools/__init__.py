"""What is built on a fitted head or a handle."""
