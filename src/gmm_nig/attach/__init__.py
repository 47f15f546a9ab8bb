"""Attaching the head to a user's model."""
