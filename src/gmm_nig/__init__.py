"""Per-point uncertainty for segmentation models, in one pass."""
