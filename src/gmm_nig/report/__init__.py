"""How a model and its uncertainty do on some scans, as text and as a page."""
