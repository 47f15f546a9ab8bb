"""What every other package rests on: checks, layouts, collectives and torch's internals."""
